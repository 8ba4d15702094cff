//! It claims all memory for a moment, so it shares its process with no other test.

use sparse_vd::{DType, Device, Error};

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "other systems may touch the pages")]
fn untouched_tensors_cannot_add_up_to_more_than_the_machine_has() {
    let device = Device::reference();
    let quarter_gib = || device.zeros(DType::U8, [1, 1 << 28]);
    let sixteen_tib = (0..1 << 16).map(|_| quarter_gib()).collect::<Result<Vec<_>, _>>();
    assert!(matches!(sixteen_tib, Err(Error::OutOfMemory { .. })));
    assert!(quarter_gib().is_ok());
}
