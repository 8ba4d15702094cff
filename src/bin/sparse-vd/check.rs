//! `sparse-vd check`: the conformance suite on one device.

use serde_json::json;
use sparse_vd::{conformance, kernel_hash};

use crate::common::Common;
use crate::outcome::Outcome;
use crate::output::{note, print};

pub fn run(quick: bool, common: &Common) -> Outcome {
    let device = common.open_device()?;
    let kernels = kernel_hash();
    note!(
        "device: {} ({}); kernels: {}",
        device.name(),
        device.description(),
        kernels.as_deref().unwrap_or("none")
    );
    let precisions =
        common.precision.map_or_else(|| device.precisions().to_vec(), |only| vec![only]);
    let mut cases = conformance::cases();
    let mut failures = Vec::new();
    cases.retain(|case| !(quick && case.is_large()));
    for &precision in &precisions {
        let device = device.with_precision(precision)?;
        for group in cases.chunk_by(|a, b| a.group() == b.group()) {
            let op = group[0].group();
            let before = failures.len();
            for case in group {
                if let Err(failure) = case.run(&device) {
                    note!("{precision} {op} {}: {failure}", case.name());
                    failures.push(json!({"precision": precision, "op": op, "case": case.name(), "cause": failure.to_string()}));
                }
            }
            if !common.json {
                let passed = group.len() - (failures.len() - before);
                print(&format!(
                    "{:<5} {op:<17} {passed:>3} of {:>3} passed",
                    precision.to_string(),
                    group.len()
                ))?;
            }
        }
    }
    let failed = failures.len();
    let total = cases.len() * precisions.len();
    let name = device.name();
    let description = device.description();
    let passed = total - failed;
    print(&if common.json {
        json!({"device": name, "description": description, "kernels": kernels, "passed": passed, "failed": failed, "failures": failures}).to_string()
    } else {
        format!("{passed} passed, {failed} failed")
    })?;
    if failed > 0 {
        Err(format!("{failed} of {total} checks failed on {name}").into())
    } else {
        Ok(())
    }
}
