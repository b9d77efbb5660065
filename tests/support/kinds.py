"""One model for each kind of graph that trips up a precision converter.

Each takes an opset and holds a product that can go to fp16.
"""

import numpy as np
import onnx
from nets import net, normal
from onnx import helper, numpy_helper

KINDS = {}
W = normal(np.random.default_rng(0), 4, 4) / np.float32(2)
IO = "g (float[4,4] x) => (float[4,4] y)"


def kind(oldest=9):
    def register(make):
        KINDS[make.__name__] = make, oldest
        return make

    return register


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


@kind()
def resize(opset):
    call = {9: "Upsample(p, scales)", 10: "Resize(p, scales)"}.get(opset, "Resize(p, roi, scales)")
    text = (
        f"g (float[1,1,4,4] x) => (float[1,1,8,8] y) {{ p = MatMul(x, w) r = {call} y = Tanh(r) }}"
    )
    return net(text, opset, w=W, roi=f32(), scales=f32(1, 1, 2, 2))


@kind(13)
def computed_scales_and_optional_inputs(opset):
    text = """g (float[1,1,4,4] x) => (float[1,1,12,12] y) {
        p = MatMul(x, w) s = Shape(p) f = Cast<to=1>(s) scales = Div(sizes, f)
        r = Resize<mode="linear">(p, "", scales) c = Clip(r, "", top) y = Tanh(c) }"""
    return net(text, opset, w=W, sizes=f32(1, 1, 12, 12), top=np.float32(1))


@kind()
def types_in_attributes(opset):
    text = """{ p = MatMul(x, w) s = Shape(p) zeros = ConstantOfShape(s)
        twos = ConstantOfShape<value=float[1]{2}>(s) eye = EyeLike<dtype=1>(p)
        noise = RandomUniformLike<low=0.0, high=1e-30>(p) half = Constant<value=float{0.5}>()
        a = Sum(p, zeros, twos, eye, noise) y = Mul(a, half) }"""
    return net(IO + text, opset, w=W)


@kind()
def existing_casts(opset):
    text = """{ a = Cast<to=1>(x) p = MatMul(a, w) b = Greater(p, far) f = Cast<to=1>(b)
        s = Shape(p) n = Cast<to=1>(s) m = ReduceSum(n) q = Div(p, m) y = Add(q, f) }"""
    return net(IO + text, opset, w=W, far=np.float32(-100))


@kind(15)
def cast_like(opset):
    text = "{ p = MatMul(x, w) k = Constant<value_int=3>() c = CastLike(k, p) y = Mul(p, c) }"
    return net(IO + text, opset, w=W)


@kind()
def shared_initializer_and_consumed_output(opset):
    text = """g (float[4,4] x) => (float[4,4] p, float[4,4] y, float[4,4] x, float[4,4] w) {
        p = MatMul(x, w) e = EyeLike(w) a = Add(p, e) y = MatMul(w, a) }"""
    return net(text, opset, w=W)


@kind()
def initializers_as_inputs(opset):
    model = net("g (float[4,4] x, float[4,4] w) => (float[4,4] y) { y = MatMul(x, w) }", opset, w=W)
    model.ir_version = 3
    return model


@kind()
def branches(opset):
    text = """{ p = MatMul(x, w) m = ReduceSum<keepdims=0>(p) c = Less(m, far)
        r = If(c) <
            then_branch = a () => (float[4,4] o) { t = MatMul(p, w) o = If(c) <
                then_branch = aa () => (float[4,4] i) { i = Add(t, p) },
                else_branch = ab () => (float[4,4] i) { i = Identity(p) }> },
            else_branch = b () => (float[4,4] o) <float[1] k = {2}> { t = Mul(p, k) o = Neg(t) }>
        y = Add(r, p) }"""
    return net(IO + text, opset, w=W, far=np.float32(1000))


@kind()
def loop(opset):
    text = """g (float[4,4] x) => (float[4,4] y, float[3,4,4] all) { p = MatMul(x, w)
        y, all = Loop(n, yes, p) <body = b (int64 i, bool go, float[4,4] h) =>
            (bool more, float[4,4] next, float[4,4] each) {
            more = Identity(go) t = MatMul(h, w) u = Add(t, p)
            next = Tanh(u) each = Neg(next) }> }"""
    return net(text, opset, w=W, n=np.int64(3), yes=np.bool_(True))


@kind()
def scan(opset):
    text = """g (float[4,4] x) => (float[4] last, float[4,4] y) { p = MatMul(x, w)
        last, y = Scan(start, p) <num_scan_inputs=1, body = b (float[4] h, float[4] row) =>
            (float[4] next, float[4] each) {
            t = MatMul(h, p) u = Add(t, row) next = Sigmoid(u) each = Mul(next, row) }> }"""
    return net(text, opset, w=W, start=f32(0, 0, 0, 0))


def _with_functions(opset, inner_opset):
    model = net(IO + "{ a = local.Outer(x, w) y = local.Inner<slope=0.5>(a, w) }", opset, w=W)
    model.opset_import.add(domain="local", version=1)
    header = f'<domain: "local", opset_import: ["" : {inner_opset}, "local" : 1]>'
    for text in (
        "Inner<slope: float = 0.25>(a, b) => (c) { p = MatMul(a, b) "
        "c = LeakyRelu<alpha: float = @slope>(p) }",
        "Outer(a, b) => (c) { p = local.Inner(a, b) c = Tanh(p) }",
    ):
        model.functions.append(onnx.parser.parse_function(header + text))
    return model


@kind()
def local_functions(opset):
    return _with_functions(opset, opset)


@kind(22)
def functions_of_another_opset(opset):
    return _with_functions(opset, 17)


@kind(11)
def sequences(opset):
    text = """{ p = MatMul(x, w) t = Tanh(p) s = SequenceConstruct(p, x) s2 = SequenceInsert(s, t)
        at = SequenceAt(s2, two) rows = SplitToSequence(at) j = ConcatFromSequence<axis=0>(rows)
        y = MatMul(j, w) }"""
    return net(IO + text, opset, w=W, two=np.int64(2))


@kind(17)
def sequence_map_and_optional(opset):
    text = """{ p = MatMul(x, w) o = Optional(p) q = OptionalGetElement(o) s = SplitToSequence(q)
        m = SequenceMap(s) <body = b (float[1,4] row) => (float[1,4] r) { r = MatMul(row, w) }>
        y = ConcatFromSequence<axis=0>(m) }"""
    return net(IO + text, opset, w=W)


@kind()
def unnamed_and_unsorted(opset):
    text = "{ y = Add(t, p) t = Tanh(p) unused = Exp(p) p = MatMul(x, w) }"
    model = net(IO + text, opset, w=W)
    for node, name in zip(model.graph.node, ("", "MatMul_0", "", ""), strict=True):
        node.name = name
    return model


@kind()
def names_that_the_rewrite_would_choose(opset):
    text = '{ "x/fp16" = Tanh(x) "y/fp16" = MatMul("x/fp16", w) y = Add("y/fp16", "w/fp16") }'
    return net(IO + text, opset, w=W, **{"w/fp16": f32(1)})


@kind(10)
def quantised(opset):
    text = """{ q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        wd = DequantizeLinear(wq, s, z) p = MatMul(d, wd) r = Relu(p)
        q2 = QuantizeLinear(r, fine, z) d2 = DequantizeLinear(q2, fine, z)
        t = Tanh(d2) y = MatMul(t, w) }"""
    scales = {"s": np.float32(0.05), "fine": np.float32(0.02), "z": np.int8(0)}
    return net(IO + text, opset, w=W, wq=(W * 20).astype(np.int8), **scales)


@kind()
def fp64(opset):
    text = """g (double[4,4] x) => (double[4,4] y) { p = MatMul(x, w) f = Cast<to=1>(p)
        t = Tanh(f) d = Cast<to=11>(t) y = Add(d, p) }"""
    return net(text, opset, w=W.astype(np.float64))


@kind()
def wholly_fp16(opset):
    text = "g (float16[4,4] x) => (float16[4,4] y) { p = MatMul(x, w) y = Softmax<axis=1>(p) }"
    return net(text, opset, w=W.astype(np.float16))


@kind()
def partly_fp16(opset):
    text = "{ h = Cast<to=10>(x) p = MatMul(h, half) f = Cast<to=1>(p) y = MatMul(f, w) }"
    return net(IO + text, opset, w=W, half=W.astype(np.float16))


@kind()
def convolutions(opset):
    text = """g (float[1,2,4,4] x) => (float[1,4] y) { c = Conv(x, k, b)
        n = BatchNormalization(c, b, b, b, b) g = Conv<group=2>(n, depthwise)
        i = InstanceNormalization(g, b, b) u = ConvTranspose(i, k) m = Flatten(u)
        y = Gemm<transB=1, alpha=0.5, beta=2.0>(m, dense, bias) }"""
    rng = np.random.default_rng(1)
    weights = {"k": (2, 2, 1, 1), "depthwise": (2, 1, 3, 3), "dense": (4, 8), "bias": (4,)}
    return net(text, opset, b=f32(1, 2), **{n: normal(rng, *s) for n, s in weights.items()})


@kind()
def recurrent(opset):
    text = """g (float[4,1,4] x) => (float[1,1,1] y) { p = MatMul(x, w)
        "", y = LSTM<hidden_size=1>(p, inner, again) }"""
    return net(text, opset, w=W, inner=W[None], again=W[None, :, :1])


@kind(11)
def sparse_constants(opset):
    def sparse(name, indices):
        values = numpy_helper.from_array(f32(1, -2, 3), name)
        return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [4, 4])

    model = net(IO + "{ p = MatMul(x, w) y = Add(p, b) }", opset)
    model.graph.sparse_initializer.append(sparse("w", i64(0, 6, 15)))
    bias = sparse("", i64([0, 1], [2, 2], [3, 0]))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["b"], sparse_value=bias))
    return model


@kind()
def foreign_operator(opset):
    text = "{ p = MatMul(x, w) g = com.microsoft.Gelu(p) t = Mul(g, p) y = MatMul(t, w) }"
    model = net(IO + text, opset, w=W)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@kind()
def data_dependent_shape(opset):
    text = """g (float[4,4] x) => (float[N] y) { p = MatMul(x, w) keep = Greater(x, zero)
        flat = Reshape(keep, all) c = Compress(p, flat) y = Tanh(c) }"""
    return net(text, opset, w=W, zero=np.float32(0), all=i64(-1))


@kind(12)
def powers_and_einsum(opset):
    text = """{ p = MatMul(x, w) a = Pow(p, two) b = Pow(p, int_two) c = Add(a, b)
        y = Einsum<equation="ij,jk,kl->il">(c, w, w) }"""
    return net(IO + text, opset, w=W, two=np.float32(2), int_two=np.int64(2))
