"""Seeded small models that spell attention, linear layers and convolutions as exporters do."""

import numpy as np
from nets import net, normal

PROJECTIONS = ("separate", "gemm", "split", "unbind")
SCALES = ("both", "queries", "scores", "computed", "none")
MASKS = ("none", "added", "selected", "guarded")


def ints(*values):
    return np.array(values, np.int64)


def attention(
    seed=0,
    projection="separate",
    scale="both",
    mask="none",
    keys="plain",
    tokens=6,
    heads=2,
    size=4,
    offset=3.0,
):
    """A norm and one attention, from `x` to `y`. `offset` is the size of the keys' common part.

    `keys` is `plain`, `rotary`, `cached` or `output`.
    """
    rng, width = np.random.default_rng(seed), heads * size
    weights = {
        "gain": 1 + normal(rng, width) / 9,
        "shift": normal(rng, width) / 2,
        "wo": normal(rng, width, width) / width**0.5,
        "by_head": ints(-1, tokens, heads, size),
        "by_token": ints(-1, tokens, width),
        "root": np.float32(size**-0.25),
        "divisor": np.float32(size**0.5),
        "zero": np.float32(0),
        "lowest": np.float32(-3e38),
        "causal": np.tril(np.ones((tokens, tokens + (keys == "cached")), bool)),
    }
    matrix = normal(rng, width, 3 * width) / np.float32(width**0.5)
    bias = normal(rng, 3, width) * np.float32([[0.3], [offset], [0.3]])
    lines = ["n = LayerNormalization(x, gain, shift)"]
    if projection == "separate":
        for name, part, offsets in zip("qkv", np.split(matrix, 3, 1), bias, strict=True):
            weights |= {f"w{name}": part.copy(), f"b{name}": offsets}
            lines.append(f"{name}0 = MatMul(n, w{name}) {name}1 = Add(b{name}, {name}0)")
    elif projection == "gemm":
        weights |= {"w": matrix.T.copy(), "b": bias.reshape(-1), "rows": ints(-1, width)}
        weights["wide"] = ints(-1, tokens, 3 * width)
        lines.append("r = Reshape(n, rows) g = Gemm<transB = 1>(r, w, b) all = Reshape(g, wide)")
    else:
        weights |= {"w": matrix, "b": bias.reshape(-1)}
        lines.append("p = MatMul(n, w) all = Add(p, b)")
    if projection == "unbind":
        weights["parts"] = ints(-1, tokens, 3, heads, size)
        weights |= {f"i{name}": np.int64(index) for index, name in enumerate("qkv")}
        lines.append("five = Reshape(all, parts) t = Transpose<perm = [2, 0, 3, 1, 4]>(five)")
        lines += [f"{name} = Gather<axis = 0>(t, i{name})" for name in "qkv"]
    else:
        if projection != "separate":
            lines.append("q1, k1, v1 = Split<axis = 2, num_outputs = 3>(all)")
        for name in "qkv":
            lines.append(f"{name}2 = Reshape({name}1, by_head)")
            lines.append(f"{name} = Transpose<perm = [0, 2, 1, 3]>({name}2)")

    q, k, v, inputs, outputs = "q", "k", "v", "", ""
    if keys == "rotary":
        weights["turn"] = normal(rng, tokens, size)
        lines.append("qr = Mul(q, turn) kr = Mul(k, turn)")
        q, k = "qr", "kr"
    elif keys == "cached":
        inputs = f", float[batch, {heads}, 1, {size}] past"
        lines.append("kc = Concat<axis = 2>(past, k) vc = Concat<axis = 2>(past, v)")
        k, v = "kc", "vc"
    elif keys == "output":
        outputs = f", float[batch, {heads}, {tokens}, {size}] k"
    lines.append(f"kt = Transpose<perm = [0, 1, 3, 2]>({k})")
    k, root = "kt", "root"
    if scale == "computed":
        weights |= {"last": np.int64(3), "quarter": np.float32(-0.25)}
        lines.append(f"dims = Shape({q}) dim = Gather(dims, last) length = Cast<to = 1>(dim)")
        lines.append("computed = Pow(length, quarter)")
        root = "computed"
    if scale in ("both", "computed"):
        lines.append(f"qs = Mul({q}, {root}) ks = Mul({root}, kt)")
        q, k = "qs", "ks"
    elif scale == "queries":
        lines.append(f"qs = Div({q}, divisor)")
        q = "qs"
    lines.append(f"product = MatMul({q}, {k})")
    scores = "product"
    if scale == "scores":
        lines.append("scaled = Div(product, divisor)")
        scores = "scaled"
    if mask == "selected":
        lines.append(f"masked = Where(causal, {scores}, lowest)")
    elif mask != "none":
        lines.append(f"mask = Where(causal, zero, lowest) masked = Add({scores}, mask)")
    lines.append(f"odds = Softmax<axis = -1>({scores if mask == 'none' else 'masked'})")
    if mask == "guarded":
        lines.append("nan = IsNaN(odds) safe = Where(nan, zero, odds)")
    lines.append(f"mixed = MatMul({'safe' if mask == 'guarded' else 'odds'}, {v})")
    lines.append("back = Transpose<perm = [0, 2, 1, 3]>(mixed) joined = Reshape(back, by_token)")
    lines.append("y = MatMul(joined, wo)")
    shape = f"float[batch, {tokens}, {width}]"
    body = "\n".join(lines)
    weights["wo"] = weights["wo"].astype(np.float32)
    return net(f"g ({shape} x{inputs}) => ({shape} y{outputs}) {{ {body} }}", 18, **weights)


def random_attention(seed):
    rng = np.random.default_rng(seed)
    keys = rng.choice(["plain", "plain", "plain", "rotary", "cached", "output"])
    return attention(seed, rng.choice(PROJECTIONS), rng.choice(SCALES), rng.choice(MASKS), keys)


def random_gemm(seed):
    rng = np.random.default_rng(seed)
    transposed, (alpha, beta) = rng.integers(2), rng.choice([1.0, 0.3, -2.0], 2)
    bias_shape = [(5,), (1, 5), (), (2, 5)][rng.integers(4)]
    return net(
        f"""g (float[2, 7] x) => (float[2, 5] y) {{
            y = Gemm<transB = {transposed}, alpha = {alpha}, beta = {beta}>(x, w, b) }}""",
        w=normal(rng, 5, 7) if transposed else normal(rng, 7, 5),
        b=np.asarray(rng.standard_normal(bias_shape), np.float32),
    )


def convolution(kernel, sizes, attributes="", bias=True, after="y = Relu(c)", seed=0, **constants):
    """A convolution `c` of 3 channels into 4, and then `after`."""
    rng, axes = np.random.default_rng(seed), ", ".join(map(str, sizes))
    unknown = ", ".join("?" * len(sizes))
    return net(
        f"""g (float[batch, 3, {axes}] x) => (float[batch, 4, {unknown}] y) {{
            c = Conv{f"<{attributes}>" * bool(attributes)}(x, w{", b" * bias}) {after} }}""",
        w=normal(rng, 4, 3, *kernel),
        b=normal(rng, 4),
        **constants,
    )


def random_patches(seed):
    rng = np.random.default_rng(seed)
    kernel = rng.integers(2, 4, rng.integers(1, 4))
    sizes = kernel * rng.integers(1, 4, len(kernel))
    return convolution(kernel, sizes, f"strides = {kernel.tolist()}", seed % 2, seed=seed)


def long_convolution(taps, channels=8, groups=1, attributes="", bias=True, seed=0):
    """A one-dimensional convolution `c` with a dynamic batch, and 4 filters in each group."""
    rng, filters = np.random.default_rng(seed), 4 * groups
    return net(
        f"""g (float[batch, {channels * groups}, 160] x) => (float[batch, {filters}, ?] y) {{
            c = Conv<group = {groups}{attributes}>(x, w{", b" * bias}) y = Relu(c) }}""",
        w=normal(rng, filters, channels, taps) / taps,
        b=normal(rng, filters),
    )


def random_long_convolution(seed):
    rng = np.random.default_rng(seed)
    taps, channels, groups = rng.integers((33, 8, 1), (140, 12, 4)).tolist()
    pads = f", pads = {rng.integers(0, taps, 2).tolist()}" * (seed % 3 > 0)
    return long_convolution(taps, channels, groups, pads, seed % 2, seed)


def random_norm(seed):
    rng = np.random.default_rng(seed)
    steps, constants, x = [], {}, "c"
    for index, op in enumerate(rng.choice(["BatchNormalization", "Mul", "Add", "Sub", "Div"], 3)):
        count, shape = (4, (4,)) if op == "BatchNormalization" else (1, (1, 4, 1, 1)[seed % 2 :])
        names = [f"k{index}{part}" for part in range(count)]
        constants |= {name: rng.uniform(0.2, 2, shape).astype(np.float32) for name in names}
        steps.append(f"s{index} = {op}({x}, {', '.join(names)})")
        x = f"s{index}"
    after = f"{' '.join(steps)} y = Relu({x})"
    return convolution((3, 3), (5, 5), bias=seed % 3 > 0, after=after, seed=seed, **constants)
