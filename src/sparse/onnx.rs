//! Export to ONNX. The messages are the few fields of `onnx.proto` that a pruned model needs.

use prost::Message;

use super::Pruned;
use crate::error::require;
use crate::nn::{PoolKind, Spec};
use crate::ops::Window;
use crate::{Activation, Result};

const IR_VERSION: i64 = 7;
const OPSET: i64 = 13;
/// Codes of `TensorProto.DataType` and of `AttributeProto.AttributeType`.
const FLOAT: i32 = 1;
const INT64: i32 = 7;
const INT: i32 = 2;
const INTS: i32 = 7;

#[derive(Message)]
struct Model {
    #[prost(int64, tag = "1")]
    ir_version: i64,
    #[prost(string, tag = "2")]
    producer_name: String,
    #[prost(message, required, tag = "7")]
    graph: Graph,
    #[prost(message, required, tag = "8")]
    opset_import: OperatorSet,
}

#[derive(Message)]
struct OperatorSet {
    #[prost(int64, tag = "2")]
    version: i64,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = "1")]
    node: Vec<Node>,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, repeated, tag = "5")]
    initializer: Vec<Tensor>,
    #[prost(message, required, tag = "11")]
    input: ValueInfo,
    #[prost(message, required, tag = "12")]
    output: ValueInfo,
}

#[derive(Message)]
struct Node {
    #[prost(string, repeated, tag = "1")]
    input: Vec<String>,
    #[prost(string, tag = "2")]
    output: String,
    #[prost(string, tag = "4")]
    op_type: String,
    #[prost(message, repeated, tag = "5")]
    attribute: Vec<Attribute>,
}

#[derive(Message)]
struct Attribute {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, optional, tag = "3")]
    i: Option<i64>,
    #[prost(int64, repeated, tag = "8")]
    ints: Vec<i64>,
    #[prost(int32, tag = "20")]
    kind: i32,
}

#[derive(Message)]
struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    data_type: i32,
    #[prost(string, tag = "8")]
    name: String,
    #[prost(bytes, tag = "9")]
    raw_data: Vec<u8>,
}

#[derive(Message)]
struct ValueInfo {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "2")]
    kind: Type,
}

#[derive(Message)]
struct Type {
    #[prost(message, required, tag = "1")]
    tensor_type: TensorType,
}

#[derive(Message)]
struct TensorType {
    #[prost(int32, tag = "1")]
    elem_type: i32,
    #[prost(message, required, tag = "2")]
    shape: Shape,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = "1")]
    dim: Vec<Dimension>,
}

#[derive(Message)]
struct Dimension {
    #[prost(int64, optional, tag = "1")]
    dim_value: Option<i64>,
    #[prost(string, optional, tag = "2")]
    dim_param: Option<String>,
}

fn wide(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

fn floats(dimensions: &[usize], values: &[f32]) -> Tensor {
    Tensor {
        dims: wide(dimensions),
        data_type: FLOAT,
        raw_data: bytemuck::pod_collect_to_vec(values),
        name: String::new(),
    }
}

fn integers(values: &[usize]) -> Tensor {
    Tensor {
        dims: wide(&[values.len()]),
        data_type: INT64,
        raw_data: bytemuck::pod_collect_to_vec(&wide(values)),
        name: String::new(),
    }
}

fn int(name: &str, value: usize) -> Attribute {
    Attribute { name: name.into(), i: Some(value as i64), ints: Vec::new(), kind: INT }
}

fn sliding(Window { kernel_size, stride, padding, dilation }: Window) -> Vec<Attribute> {
    let lists = [
        ("kernel_shape", &kernel_size[..]),
        ("strides", &stride),
        ("pads", &[padding; 2].concat()),
        ("dilations", &dilation),
    ];
    lists
        .map(|(name, values)| Attribute {
            name: name.into(),
            i: None,
            ints: wide(values),
            kind: INTS,
        })
        .into()
}

fn batch_of(name: &str, width: usize) -> ValueInfo {
    let dim = vec![
        Dimension { dim_value: None, dim_param: Some("batch".into()) },
        Dimension { dim_value: Some(width as i64), dim_param: None },
    ];
    ValueInfo {
        name: name.into(),
        kind: Type { tensor_type: TensorType { elem_type: FLOAT, shape: Shape { dim } } },
    }
}

impl Graph {
    /// Applies an operator to the latest value and some constants.
    fn apply(
        &mut self,
        op_type: &str,
        constants: impl IntoIterator<Item = Tensor>,
        attribute: Vec<Attribute>,
    ) {
        let mut input = vec![self.latest()];
        let output = format!("{}_{op_type}", self.node.len());
        for constant in constants {
            input.push(format!("{output}.{}", input.len()));
            self.initializer.push(Tensor { name: input[input.len() - 1].clone(), ..constant });
        }
        self.node.push(Node { input, output, op_type: op_type.into(), attribute });
    }

    /// The name of the latest value.
    fn latest(&self) -> String {
        self.node.last().map_or(&self.input.name, |last| &last.output).clone()
    }

    fn activate(&mut self, activation: Activation) {
        let scalar = |value| [floats(&[], &[value])];
        match activation {
            Activation::Identity => {}
            Activation::Relu => self.apply("Relu", [], Vec::new()),
            Activation::Tanh => self.apply("Tanh", [], Vec::new()),
            // Its own operator needs opset 20. Runtimes know this form, and fuse it.
            Activation::Gelu => {
                let x = self.latest();
                self.apply("Div", scalar(std::f32::consts::SQRT_2), Vec::new());
                self.apply("Erf", [], Vec::new());
                self.apply("Add", scalar(1.0), Vec::new());
                self.apply("Mul", [], Vec::new());
                let product = self.node.len() - 1;
                self.node[product].input.insert(0, x);
                self.apply("Mul", scalar(0.5), Vec::new());
            }
        }
    }

    fn pool(&mut self, spec: &Spec) {
        let Some(window) = spec.pool else { return };
        let mut attributes = sliding(window);
        match spec.pool_kind {
            PoolKind::Max => self.apply("MaxPool", [], attributes),
            PoolKind::Average => {
                attributes.retain(|attribute| attribute.name != "dilations");
                attributes.push(int("count_include_pad", 1));
                self.apply("AveragePool", [], attributes);
            }
        }
    }
}

impl Pruned {
    /// The model as an ONNX file (opset 13), with dense weights between the live units.
    ///
    /// Its `input` is f32 raw examples, one a row, with all of the original features. Its `output` is
    /// the logits, or a regression's means in the targets' units.
    pub fn to_onnx(&self) -> Result<Vec<u8>> {
        let weights: usize = self.layers.iter().map(|layer| layer.spec.weight_count()).sum();
        require!(weights < 500_000_000, "{weights} weights pass ONNX's limit of 2 GiB");
        let input = batch_of("input", self.features);
        let output = batch_of("output", self.outputs());
        let mut graph = Graph {
            name: "sparse-vd".into(),
            input,
            output,
            node: Vec::new(),
            initializer: Vec::new(),
        };
        let inputs: Vec<_> = self.inputs.iter().map(|&input| input as usize).collect();
        graph.apply("Gather", [integers(&inputs)], vec![int("axis", 1)]);
        if let Some(preprocessing) = &self.preprocessing {
            let live = preprocessing.of_features(&inputs);
            let remainder = live.remainder.iter().map(|&value| value as f32).collect();
            for (op_type, values) in [("Sub", live.offset), ("Sub", remainder), ("Mul", live.scale)]
            {
                if !values.is_empty() {
                    graph.apply(op_type, [floats(&[inputs.len()], &values)], Vec::new());
                }
            }
        }
        for layer in &self.layers {
            let spec = &layer.spec;
            let constants = [
                floats(&spec.dimensions().theta, &layer.dense()?),
                floats(&[layer.bias.len()], &layer.bias),
            ];
            if let Some(convolution) = spec.convolution() {
                // A 0 in a new shape keeps the old size.
                graph.apply(
                    "Reshape",
                    [integers(&[&[0], &convolution.input[..]].concat())],
                    Vec::new(),
                );
                graph.apply(
                    "Conv",
                    constants,
                    sliding(convolution.window)
                        .into_iter()
                        .chain([int("group", convolution.groups)])
                        .collect(),
                );
                graph.activate(spec.activation);
                graph.pool(spec);
                graph.apply("Flatten", [], Vec::new());
            } else {
                graph.apply("Gemm", constants, vec![int("transB", 1)]);
                graph.activate(spec.activation);
            }
        }
        if let Some(scaling) = self.preprocessing.as_ref().and_then(|ends| ends.targets.as_ref()) {
            graph.apply("Mul", [floats(&[], &[scaling.deviation as f32])], Vec::new());
            graph.apply(
                "Add",
                [floats(
                    &[self.outputs()],
                    &Vec::from_iter(scaling.mean.iter().map(|&mean| mean as f32)),
                )],
                Vec::new(),
            );
        }
        graph.node.iter_mut().rev().take(1).for_each(|last| last.output = "output".into());
        Ok(Model {
            ir_version: IR_VERSION,
            producer_name: "sparse-vd".into(),
            graph,
            opset_import: OperatorSet { version: OPSET },
        }
        .encode_to_vec())
    }
}
