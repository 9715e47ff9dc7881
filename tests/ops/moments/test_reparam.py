"""reparam_kl against torch.distributions and autograd, and its noise against Philox's published answers."""

import math

import mpmath
import pytest
import scipy.stats
import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import uqkernels as uq
from uqkernels.backends.reference.moments.philox import philox
from uqkernels.ops.noise import gaussian_noise

# Counter, key and result, from kat_vectors in Random123.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]
SHAPES = [(1,), (700, 3), (2, 3, 100), (5, 1030), (40, 2048), (2, 40_001)]


def seeded(*arguments, **options):
    return uq.reparam_kl(*arguments, generator=torch.Generator().manual_seed(7), **options)


def standard_noise(shape, device="cpu", **options):
    zeros = torch.zeros(shape, device=device)
    return seeded(zeros, zeros, **options)[0].cpu()


def true_kl(mean, log_var, prior_mean=0.0, prior_var=1.0):
    prior = Normal(*(torch.as_tensor(x).double() for x in (prior_mean, prior_var**0.5)))
    return kl_divergence(Normal(mean.double(), (log_var.double() / 2).exp()), prior)


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_philox_known_answers(counter, key, expected):
    words = philox(key[0] | key[1] << 32, *map(torch.tensor, counter))
    assert tuple(word.item() for word in words) == expected


def test_the_first_normals_come_from_the_first_known_answer(target):
    w = KNOWN_ANSWERS[0][2]
    expected = []
    for radius, angle in w[:2], w[2:]:
        r = math.sqrt(-2 * math.log((radius // 2 + 0.5) / 2**31))
        theta = (angle - 2**32 * (angle >= 2**31)) / 2**32 * math.pi
        expected += [(-1) ** radius * r * math.cos(theta), r * math.sin(theta)]
    noise = gaussian_noise(torch.ones(4, device=target.device), 0, 0, 0, 1)
    assert noise[0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_noise_depends_on_the_seed_and_the_logical_index_alone(target, shape):
    with uq.use_backend("reference"):
        expected = standard_noise(math.prod(shape), num_samples=3).view(3, *shape)
    assert_close(standard_noise(shape, target.device, num_samples=3), expected, rtol=0, atol=2e-6)
    assert_close(standard_noise(shape, target.device), expected[0], rtol=0, atol=2e-6)


def test_perturbations_can_be_drawn_in_chunks(target):
    var, seed = torch.rand(37, 301), 2**62 + 12345
    with uq.use_backend("reference"):
        expected = var.sqrt() * gaussian_noise(torch.ones_like(var), seed, 5, 0, 5)
        other = gaussian_noise(var, seed, 6, 0, 5)
    chunks = [gaussian_noise(var.to(target.device), seed, 5, *chunk) for chunk in ((0, 2), (2, 3), (5, 0))]
    assert_close(torch.cat(chunks).cpu(), expected, rtol=0, atol=2e-6)
    assert abs((other * expected).mean()) < 0.015


def test_noise_is_standard_normal():
    noise = standard_noise((2048, 2048), num_samples=4).flatten().double()
    n = len(noise)
    for power, mean, var in (1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96), (6, 15, 10170):
        assert abs(noise.pow(power).mean() - mean) < 4 * math.sqrt(var / n)
    for side in noise, -noise:
        for threshold in 2, 3, 4, 4.7:
            expected = n * scipy.stats.norm.sf(threshold)
            assert abs((side > threshold).sum() - expected) < 4 * math.sqrt(expected)
    counts = torch.histc(torch.special.ndtr(noise), 1000, 0, 1)
    assert scipy.stats.chisquare(counts.numpy()).pvalue > 1e-3


def test_noise_is_independent_across_elements_samples_and_calls():
    zeros = torch.zeros(2**20)
    (first, second), later = uq.reparam_kl(zeros, zeros, num_samples=2)[0], uq.reparam_kl(zeros, zeros)[0]
    neighbours = [first.roll(lag) for lag in (1, 2, 3, 4, 8, 16, 1024)]
    series = torch.stack([first, second, later, *neighbours[:1]]), torch.stack([first, *neighbours])
    for group in series:
        # Squares would show the shared radius of a faulty Box-Muller pair.
        for values in group, group.square():
            assert (torch.corrcoef(values)[0, 1:].abs() < 4 / 2**10).all()


def test_kl_is_exact_also_where_it_cancels(target):
    sizes = torch.cat([torch.logspace(-12, 1.5, 300), torch.linspace(0.2, 0.7, 300)])
    log_var = torch.cat([sizes, -sizes, torch.zeros(1)])[:, None]
    with mpmath.workdps(50):
        expected = [float(mpmath.expm1(l) - l) / 2 for l in log_var.flatten().tolist()]
        slopes = [float(mpmath.expm1(l)) / 2 for l in log_var.flatten().tolist()]
    l = log_var.to(target.device).requires_grad_()
    kl = uq.reparam_kl(torch.zeros_like(l), l)[1]
    assert kl.tolist() == pytest.approx(expected, rel=1e-5, abs=0)
    assert torch.autograd.grad(kl.sum(), l)[0].flatten().tolist() == pytest.approx(slopes, rel=1e-5, abs=0)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_samples": 3, "prior_mean": 0.5, "prior_var": 0.2, "log_var_bounds": (-1, 0.7)}],
    ids=["plain", "options"],
)
def test_values_gradients_and_diagnostics_on_two_halves_of_a_projection(target, shape, options):
    projection = torch.randn(*shape[:-1], 2 * shape[-1])
    ours, exact = projection.to(target.device).clone().requires_grad_(), projection.double().requires_grad_()
    z, kl, diagnostics = seeded(*ours.chunk(2, -1), **options, diagnostics=True, band=(-0.5, 1))
    assert_close(seeded(*ours.chunk(2, -1), **options), (z, kl))

    mean, log_var = exact.chunk(2, -1)
    log_var = log_var.clamp(*options.get("log_var_bounds", (-math.inf, math.inf)))
    true_z = mean + (log_var / 2).exp() * standard_noise(
        shape, target.device, num_samples=options.get("num_samples")
    )
    kls = true_kl(mean, log_var, options.get("prior_mean", 0.0), options.get("prior_var", 1.0))
    same = {"check_device": False, "check_dtype": False, "rtol": 1e-5}
    assert_close(z, true_z, **same, atol=2e-6)
    assert_close(kl, kls.sum(-1), **same, atol=0)

    for i, values in enumerate([kls, log_var.exp(), mean**2, ((mean >= -0.5) & (mean <= 1)).double()]):
        assert_close(diagnostics.per_example[i], values.mean(-1), **same, atol=0)
        assert_close(diagnostics.per_unit[i], values.reshape(-1, shape[-1]).mean(0), **same, atol=1e-6)
        assert not diagnostics.per_unit[i].requires_grad

    grads = torch.randn(z.shape), torch.randn(kl.shape)
    torch.autograd.backward((z, kl), [g.to(target.device) for g in grads])
    torch.autograd.backward((true_z, kls.sum(-1)), [g.double() for g in grads])
    assert_close(ours.grad, exact.grad, **same, atol=2e-5)


def test_tensor_priors(target):
    exact = [
        x.double().requires_grad_()
        for x in (torch.randn(6, 9), torch.randn(6, 9), torch.randn(9), torch.rand(6, 1) + 0.1)
    ]
    ours = [x.detach().float().to(target.device).requires_grad_() for x in exact]
    options = {"log_var_bounds": (-1, 1), "diagnostics": True}
    z, kl, diagnostics = seeded(*ours[:2], prior_mean=ours[2], prior_var=ours[3], **options)
    plain_z, _, plain = seeded(*ours[:2], **options)
    kls = true_kl(exact[0], exact[1].clamp(-1, 1), *exact[2:])
    same = {"check_device": False, "check_dtype": False, "rtol": 1e-5, "atol": 1e-5}
    assert_close((z, diagnostics.per_unit[1:]), (plain_z, plain.per_unit[1:]))
    assert_close((kl, diagnostics.per_unit.kl), (kls.sum(-1), kls.mean(0)), **same)
    assert_close(torch.autograd.grad(kl.sum(), ours), torch.autograd.grad(kls.sum(), exact), **same)


@pytest.mark.parametrize(
    ("shape", "prior_shape"),
    [((3, 4, 64), (3, 4, 64)), ((300, 5), (300, 5)), ((30, 5), (5,)), ((2, 1030), ()), ((0, 3), (3,))],
    ids=str,
)
def test_a_learned_prior(target, shape, prior_shape):
    exact = [torch.randn(size).double().requires_grad_() for size in (shape, shape, prior_shape, prior_shape)]
    ours = [x.detach().float().to(target.device).requires_grad_() for x in exact]
    z, kl = seeded(*ours[:2], prior_mean=ours[2], prior_log_var=ours[3])
    true_z = exact[0] + (exact[1] / 2).exp() * standard_noise(shape, target.device)
    true = true_z, true_kl(*exact[:3], exact[3].exp()).sum(-1)
    same = {"check_device": False, "check_dtype": False, "rtol": 2e-5, "atol": 2e-5}
    assert_close((z, kl), true, **same)
    grads = torch.randn(z.shape), torch.rand(kl.shape)
    got = torch.autograd.grad((z, kl), ours, [g.to(target.device) for g in grads])
    assert_close(got, torch.autograd.grad(true, exact, [g.double() for g in grads]), **same)


def test_a_learned_prior_in_any_form(target):
    mean, log_var, center, spread = torch.randn(6, 4 * 37, device=target.device).bfloat16().chunk(4, -1)
    for given in (center, spread), (center.float(), 0.3), (0.5, spread.T.contiguous().T), (0.5, -2):
        kl = uq.reparam_kl(mean, log_var, prior_mean=given[0], prior_log_var=given[1])[1]
        true = true_kl(mean, log_var, given[0], torch.as_tensor(given[1]).double().exp()).sum(-1)
        assert_close(kl.double(), true, rtol=1e-5, atol=0)
    spread[2, 5] = math.nan
    assert uq.reparam_kl(mean, log_var, prior_log_var=spread)[1].isnan().nonzero().tolist() == [[2]]


@pytest.mark.parametrize("dim", [(1, 2, 3), 1, -1, (3, 0)], ids=str)
@pytest.mark.parametrize("num_samples", [None, 2])
def test_dim_log_prob_and_memory_format(kernel, dim, num_samples):
    projection, center = torch.randn(2, 6, 4, 5).to(kernel.device), torch.randn(3, 1, 1).to(kernel.device)
    options = {"dim": dim, "num_samples": num_samples, "log_var_bounds": (-1, 1), "prior_mean": center}
    dims, draws = [d % 4 - 4 for d in torch.tensor(dim).view(-1).tolist()], []
    for layout in torch.contiguous_format, torch.channels_last:
        both = projection.clone(memory_format=layout).requires_grad_()
        z, kl, log_prob, diagnostics = seeded(*both.chunk(2, 1), **options, log_prob=True, diagnostics=True)
        assert (z if num_samples is None else z[1]).is_contiguous(memory_format=layout)
        mean, log_var = both.double().chunk(2, 1)
        kls = true_kl(mean, log_var.clamp(-1, 1), center)
        true = Normal(mean, (log_var.clamp(-1, 1) / 2).exp()).log_prob(z.double()).sum(dims)
        same = {"check_dtype": False, "rtol": 1e-5, "atol": 2e-5}
        assert_close((kl, log_prob), (kls.sum(dims), true), **same)
        assert_close(diagnostics.per_unit.kl, kls.mean([d for d in range(-4, 0) if d not in dims]), **same)
        assert_close(
            *(torch.autograd.grad(x.sum(), both, retain_graph=True) for x in (log_prob, true)), **same
        )
        draws.append(z)
    assert torch.equal(*draws)


def test_log_prob_keeps_its_digits_where_sigma_is_tiny():
    mean, log_var = torch.full((50, 4), 100.0), torch.full((50, 4), -40.0)
    expected = Normal(0, 1).log_prob(standard_noise((50, 4))).sum(-1) + 4 * 20
    assert_close(seeded(mean, log_var, log_prob=True)[2], expected)


@pytest.mark.release
def test_the_options_compile_as_one_graph(fixed_noise):
    def call(mean, log_var):
        return uq.reparam_kl(mean, log_var, dim=(1, 3), prior_log_var=log_var.flip(0), log_prob=True)

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    results = [f(x, x / 2) for f in (call, compiled)]
    assert_close(*results, check_stride=True)
    assert_close(*(torch.autograd.grad(sum(y.sum() for y in out), x) for out in results))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *(({"dim": dim}, ValueError) for dim in (2, -3, (), (1, -1))),
        ({"dim": None}, TypeError),
        ({"prior_log_var": torch.ones(4)}, ValueError),
        ({"prior_log_var": 0.0, "prior_var": 2.0}, ValueError),
    ],
    ids=str,
)
def test_a_bad_dim_or_prior_is_named(options, error):
    with pytest.raises(error, match=f"^{next(iter(options))} "):
        uq.reparam_kl(torch.ones(2, 3), torch.ones(2, 3), **options)


def test_no_samples_draw_nothing(target):
    mean = torch.randn(3, 5, device=target.device, requires_grad=True)
    state = torch.get_rng_state()
    z, kl = uq.reparam_kl(mean, torch.zeros_like(mean), num_samples=0)
    assert z.shape == (0, 3, 5)
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(torch.autograd.grad(kl.sum(), mean)[0], mean)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types(target, dtype):
    mean, log_var = torch.randn(2, 7, 50, device=target.device).to(dtype)
    (z, kl), (wide_z, wide_kl) = seeded(mean, log_var), seeded(mean.float(), log_var.float())
    assert_close((z, kl), (wide_z.to(dtype), wide_kl))


def test_nan_propagates_through_the_bounds(target):
    log_var = torch.tensor([[math.nan], [1e4], [-1e4]], device=target.device)
    z, kl = uq.reparam_kl(torch.zeros_like(log_var), log_var, log_var_bounds=(-5, 5))
    assert z.isfinite().flatten().tolist() == kl.isfinite().tolist() == [False, True, True]
    z, kl = uq.reparam_kl(torch.zeros_like(log_var), log_var)
    assert (z[2].item(), kl[2].item()) == (0, pytest.approx(4999.5))
    assert kl[1].item() == math.inf


def test_two_halves_are_not_copied():
    projection = torch.randn(4, 64, 1024)
    with torch.profiler.profile(profile_memory=True) as profile:
        z, _ = uq.reparam_kl(*projection.chunk(2, -1))
    assert z.nbytes <= sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 1.1 * z.nbytes


@pytest.mark.parametrize(
    "compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.integration)]
)
def test_noise_is_fresh_and_manual_seed_repeats_it(kernel, compiler):
    def twice(x):
        return torch.stack([uq.reparam_kl(x, x)[0] for _ in range(2)])

    run = torch.compile(twice, fullgraph=True, backend=compiler) if compiler else twice
    x = torch.zeros(64, device=kernel.device, requires_grad=True)
    run(x)
    torch.manual_seed(1)
    first, second = run(x), run(x)
    assert torch.cat([first, second]).unique().numel() == 4 * 64
    assert_close(torch.autograd.grad(first.sum(), x)[0], (1 + first / 2).sum(0))
    torch.manual_seed(1)
    assert torch.equal(run(x), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_noise_or_refuses(kernel, reentrant):
    x = torch.zeros(64, device=kernel.device, requires_grad=True)
    z = checkpoint(lambda x: uq.reparam_kl(x, x)[0], x, use_reentrant=reentrant)
    z.sum().backward()
    assert_close(x.grad, 1 + z / 2)
    generator = torch.Generator()
    z = checkpoint(lambda x: uq.reparam_kl(x, x, generator=generator)[0], x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="generator cannot be used under activation checkpointing"):
        z.sum().backward()


def test_vmap_follows_its_randomness_flag():
    x = torch.zeros(3, 8)
    for randomness, distinct in ("same", 8), ("different", 24):
        assert torch.func.vmap(uq.reparam_kl, randomness=randomness)(x, x)[0].unique().numel() == distinct


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("num_samples", -1, ValueError),
        ("num_samples", 2.0, TypeError),
        ("generator", 3, TypeError),
        ("prior_var", 0.0, ValueError),
        ("prior_mean", math.nan, ValueError),
        ("prior_mean", torch.ones(2, 3, 4), ValueError),
        ("log_var_bounds", (1, -1), ValueError),
        ("band", 1.0, TypeError),
    ],
)
def test_bad_options_are_named(name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        uq.reparam_kl(torch.ones(3, 4), torch.ones(3, 4), **{name: value})
