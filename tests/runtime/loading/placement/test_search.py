"""Real models' sizes, measured by llama.cpp on files without weights, on made-up laptops."""

import dataclasses
import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import localspec
from localspec.backend.context import memory_estimate
from localspec.backend.context.params import ContextSettings
from localspec.backend.ffi.layout import Device, KVCacheConfig, Offload
from localspec.loading.placement import cost_model, explain
from localspec.loading.placement.layers import ModelPlacement
from localspec.loading.placement.search import CONTEXTS, Machine, MemoryRequest, place, why_not_head
from localspec_registry.library import catalog
from tests.support.shapes import SHAPES, hollow_model

MIB, GIB = 1 << 20, 1 << 30
DRAFTS = {"qwen3": "qwen3:0.6b", "gemma3": "gemma3:270m"}


def card(free_mib, memory=32, free=26):
    gpu = Device("GPU", "a card", free_mib * MIB, free_mib * MIB)
    return Machine((gpu,), memory * GIB, free * GIB, GIB)


def unified(memory, for_gpu, free, carve_out=0):
    gpu = Device("GPU", "integrated", int(for_gpu * GIB), int(for_gpu * GIB), unified=True)
    return Machine((gpu,), memory * GIB, free * GIB, GIB, carve_out * GIB)


def cpu(memory, free):
    return Machine((), int(memory * GIB), int(free * GIB), GIB)


# A desktop takes some of each card. Metal offers two thirds of a Mac's memory, or three quarters.
MACHINES = {
    "4 GB": card(3700),
    "6 GB": card(5700),
    "8 GB": card(7100),
    "12 GB": card(11_200),
    "16 GB": card(15_200),
    "integrated": unified(32, 16, free=26),
    "Mac 8": unified(8, 16 / 3, free=5),
    "Mac 16": unified(16, 32 / 3, free=11),
    "Mac 36": unified(36, 27, free=29),
}


@pytest.fixture(scope="module")
def request_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")

    @functools.cache
    def measured(name):
        path = hollow_model(folder / name.replace(":", "-"), SHAPES[name])
        if listed := catalog.find(f"{name}-{SHAPES[name].quant}"):
            assert path.stat().st_size == pytest.approx(listed[0].size, rel=0.04)
        first = ContextSettings(CONTEXTS[0], 1, "f16", None, name not in DRAFTS.values(), 4)
        sizes = memory_estimate.measure(path, first, CONTEXTS[-1], None, for_gpu=True)
        # The buffers differ a little between back ends, so they get a round size near the true one.
        buffers = (128 if first.verifies else 48) * MIB
        kv_spec = dataclasses.replace(sizes.kv_spec, compute=buffers, compute_per_token=0)
        return dataclasses.replace(sizes, kernel_share=1.0, kv_spec=kv_spec)

    def make(name, context=None, **options):
        sizes = (context,) if context else CONTEXTS
        return MemoryRequest(name, measured(name), sizes, **{"may_quantise_kv": True} | options)

    return make


@pytest.fixture(scope="module")
def plan(request_for):
    def make(name, machine, context=None, draft="auto", **options):
        """The chosen plan, and the notices."""
        helper = draft and DRAFTS.get(name.partition(":")[0])
        drafts = [request_for(helper, context, required=draft == "named")] if helper else []
        target = request_for(name, context, **options)
        plans = place(target, drafts, machine)
        return plans[0], " ".join(explain.notices(plans, target, drafts, machine))

    return make


def outcome(plan):
    cache, offload = plan.target.estimate.cache, plan.target.offload
    words = [f"{offload.layers} layers", str(cache.size)]
    words += [f"{offload.cpu_experts} experts out"] * bool(offload.cpu_experts)
    words += [cache.kv_type] * (cache.kv_type != "f16") + ["windows"] * cache.windowed
    words += [
        f"draft on {'GPU' if placement.offload.layers else 'CPU'}" for placement in plan.drafts
    ]
    return ", ".join(words)


# To check a row, take 1,024 MiB from what the GPU has free, 128 for the target's buffers and 48 for
# the draft's, and fill the rest from this table, in MiB. The output counts as a layer, and a q8_0
# cache is 53% of an f16 one. In main memory, caches get an eighth of it for 8,192 tokens, and a
# sixteenth for more. If anything stays on the CPU, also take off its largest matrix, which is about
# a third of a layer, and for whole layers one layer's cache.
#
#                  layers  a layer  and its experts  output  the cache of 4,096 tokens
#   Qwen3-4B       36 + 1     57.5                      304    576
#   Qwen3-8B       36 + 1    110.2                      487    576
#   Gemma 3 12B    48 + 1    128.5                      788  1,536, or 256 and 1,440 for windows
#   Qwen3-30B-A3B  48 + 1     11.2            348.8     243    384
#   gpt-oss-20b    24 + 1     27.3            404.5     587    192, or 96 and 24 for windows
#   Qwen3-0.6B     28 + 1      8.4                      158    448
#   Gemma 3 270M   18 + 1      3.0                      170     72
CASES = {
    "qwen3:4b": {
        # 2,676 MiB: the weights and buffers alone take 2,500.
        "4 GB": "34 layers, 4096, q8_0",
        "6 GB": "37 layers, 8192, draft on GPU",
        "8 GB": "37 layers, 8192, draft on GPU",
        "12 GB": "37 layers, 16384, draft on GPU",
        "16 GB": "37 layers, 32768, draft on GPU",
        "integrated": "37 layers, 8192, draft on GPU",
        "Mac 8": "37 layers, 4096, draft on GPU",
        "Mac 16": "37 layers, 8192, draft on GPU",
        "Mac 36": "37 layers, 8192, draft on GPU",
    },
    "qwen3:8b": {
        "4 GB": "16 layers, 4096, draft on CPU",
        "6 GB": "34 layers, 4096, q8_0, draft on CPU",
        # 6,076 MiB: 5,160 for the target and 890 for the draft leave none for more context.
        "8 GB": "37 layers, 4096, draft on GPU",
        "12 GB": "37 layers, 16384, draft on GPU",
        "16 GB": "37 layers, 32768, draft on GPU",
        "integrated": "37 layers, 8192, draft on GPU",
        # The target alone is more than the 5 GiB that are free.
        "Mac 8": "30 layers, 4096",
        "Mac 16": "37 layers, 8192, draft on GPU",
        "Mac 36": "37 layers, 8192, draft on GPU",
    },
    "gemma3:12b": {
        # So little is on the GPU that a longer context would cost as few layers as the draft does.
        "4 GB": "9 layers, 4096, draft on GPU",
        "6 GB": "23 layers, 4096, draft on CPU",
        "8 GB": "35 layers, 4096, q8_0, draft on CPU",
        # 10,176 MiB: 7,080 without the cache, 2,464 for it in windows, and 560 for the draft.
        "12 GB": "49 layers, 16384, windows, draft on GPU",
        "16 GB": "49 layers, 16384, draft on GPU",
        "integrated": "49 layers, 8192, draft on GPU",
        "Mac 8": "refused",
        "Mac 16": "49 layers, 8192, windows, draft on GPU",
        "Mac 36": "49 layers, 8192, draft on GPU",
    },
    # Each draft token brings experts of its own to read, so a draft model does not pay.
    "qwen3:30b-a3b": {
        # All but the experts takes 1,680 MiB, and what is left holds those of two layers.
        "4 GB": "49 layers, 8192, 46 experts out",
        "6 GB": "49 layers, 8192, 40 experts out",
        "8 GB": "49 layers, 8192, 36 experts out",
        "12 GB": "49 layers, 8192, 25 experts out",
        "16 GB": "49 layers, 8192, 13 experts out",
        "integrated": "49 layers, 8192, 10 experts out",
        "Mac 8": "refused",
        "Mac 16": "refused",
        "Mac 36": "49 layers, 16384",
    },
    "gpt-oss:20b": {
        # On these two, the 168 MiB that windows save make room for one more layer's experts.
        "4 GB": "25 layers, 8192, 22 experts out, windows",
        "6 GB": "25 layers, 8192, 17 experts out, windows",
        "8 GB": "25 layers, 8192, 14 experts out",
        "12 GB": "25 layers, 8192, 4 experts out",
        "16 GB": "25 layers, 32768",
        "integrated": "25 layers, 32768",
        "Mac 8": "refused",
        "Mac 16": "25 layers, 4096, 4 experts out",
        "Mac 36": "25 layers, 32768",
    },
}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", CASES)
def test_real_models_get_the_expected_placement_on_typical_laptops(plan, name, machine):
    if (expected := CASES[name][machine]) == "refused":
        with pytest.raises(localspec.LoadError, match=r"needs .* Choose a smaller model"):
            plan(name, MACHINES[machine])
    else:
        assert outcome(plan(name, MACHINES[machine])[0]) == expected


@pytest.mark.parametrize(
    ("cache", "mib"),
    [
        (KVCacheConfig(4096), 1536),
        (KVCacheConfig(32768), 12_288),
        (KVCacheConfig(32768, windowed=True), 3488),
        (KVCacheConfig(32768, "q8_0"), 6528),
    ],
)
def test_gemmas_caches_have_the_sizes_that_llama_cpp_allocates(request_for, cache, mib):
    assert request_for("gemma3:12b").with_cache(cache).cache_bytes == mib * MIB


def test_a_long_context_quantises_the_kv_cache_to_keep_every_layer_and_says_so(plan):
    """The target takes 4,580 MiB and a cache of 2,304 or 1,224, of 6,076."""
    chosen, told = plan("qwen3:8b", MACHINES["8 GB"], 16384)
    assert outcome(chosen) == "37 layers, 16384, q8_0"
    assert "as q8_0" in told
    chosen, told = plan("qwen3:8b", MACHINES["8 GB"], 16384, draft=None, may_quantise_kv=False)
    assert outcome(chosen) == "31 layers, 16384"
    assert told == "31 of 37 layers of qwen3:8b fit in GPU memory."


def test_a_draft_cuts_its_own_cache_to_stay_on_the_gpu(plan):
    """The target leaves 1,290 MiB. The draft takes 440, and 952 for 16,384 tokens at q8_0."""
    chosen, told = plan("qwen3:8b", card(9200), 16384)
    assert outcome(chosen) == "37 layers, 16384, draft on GPU"
    assert chosen.drafts[0].estimate.cache == KVCacheConfig(8192, "q8_0")
    assert "rests beyond 8,192 tokens" in told


def test_a_draft_without_room_on_the_gpu_runs_on_the_cpu_and_says_so(plan):
    assert "qwen3:0.6b runs on the CPU" in plan("qwen3:8b", MACHINES["4 GB"])[1]


def test_a_draft_that_cannot_pay_is_left_out_unless_it_is_named(plan):
    chosen, told = plan("qwen3:30b-a3b", MACHINES["8 GB"])
    assert chosen.drafts == ()
    assert "qwen3:0.6b is left out: the GPU has no room for it" in told
    assert len(plan("qwen3:30b-a3b", MACHINES["8 GB"], draft="named")[0].drafts) == 1


def test_a_draft_that_is_kept_off_the_gpu_does_not_blame_it(request_for):
    target, machine = request_for("qwen3:30b-a3b"), MACHINES["16 GB"]
    drafts = [request_for("qwen3:0.6b", layers=0, required=False)]
    *_, told = explain.notices(place(target, drafts, machine), target, drafts, machine)
    assert told == "The draft qwen3:0.6b is left out: on the CPU it would not save time."


def test_layers_that_overfill_a_gpu_are_told(plan):
    assert "gpu_layers" in plan("qwen3:8b", MACHINES["4 GB"], draft=None, layers="all")[1]
    assert plan("qwen3:8b", MACHINES["12 GB"], draft=None, layers="all")[1] == ""


def test_only_a_named_draft_may_take_layers_where_that_is_faster(plan):
    """The target leaves 320 MiB, and the draft needs 680. Four layers make way for it."""
    automatic, named = (plan("qwen3:8b", card(6500), draft=how)[0] for how in ("auto", "named"))
    assert outcome(automatic) == "37 layers, 4096"
    assert outcome(named) == "33 layers, 4096, draft on GPU"


def test_a_draft_without_memory_is_left_out_where_a_named_one_is_an_error(plan):
    chosen, told = plan("qwen3:8b", cpu(6.4, 6.4))
    assert outcome(chosen) == "0 layers, 4096"
    assert "left out: too little memory is free" in told
    with pytest.raises(localspec.LoadError, match="smaller draft"):
        plan("qwen3:8b", cpu(6.4, 6.4), draft="named")


@pytest.mark.parametrize(
    ("memory", "free", "context"), [(8, 6, 4096), (16, 12, 8192), (16, 3, 4096), (64, 50, 16384)]
)
def test_the_context_in_main_memory_follows_what_is_spare(plan, memory, free, context):
    """The cache takes 1,152 MiB at 8,192 tokens."""
    chosen, _ = plan("qwen3:4b", cpu(memory, free), draft=None)
    assert chosen.target.estimate.cache == KVCacheConfig(context)


def test_unified_memory_counts_once_and_a_carve_out_adds_to_it(plan):
    """A laptop of 16 GiB, of which firmware keeps 8 for the GPU, which may also use 4 more."""
    chosen, _ = plan("gemma3:12b", unified(8, 12, free=6, carve_out=8))
    assert outcome(chosen).startswith("49 layers")
    with pytest.raises(localspec.LoadError, match=r"needs 8\.\d GB.*7\.7 GB"):
        plan("gemma3:12b", unified(8, 12, free=6))


def test_a_smaller_reserve_gives_more_layers(plan):
    machine = dataclasses.replace(MACHINES["6 GB"], reserve=400 * MIB)
    assert outcome(plan("qwen3:8b", machine, draft=None)[0]) == "37 layers, 4096"


@pytest.mark.parametrize(("asked", "given"), [(0, 0), (7, 7), (999, 37), (-1, 37), ("all", 37)])
def test_explicit_layers_win(request_for, asked, given):
    draft = request_for("qwen3:0.6b", layers=asked, required=False)
    [chosen, *_] = place(request_for("qwen3:8b", layers=asked), [draft], card(1500))
    assert chosen.target.offload.layers == given
    assert chosen.drafts[0].offload.layers == min(given, 29)


@pytest.mark.parametrize(
    ("options", "layers", "kept"),
    [
        ({"cpu_experts": 0}, 15, 0),
        ({"cpu_experts": "all"}, 49, 48),
        ({"cpu_experts": 40}, 49, 40),
        ({"layers": "all"}, 49, 35),
        ({"layers": 0, "cpu_experts": "all"}, 0, 0),
    ],
    ids=str,
)
def test_explicit_experts_win(plan, options, layers, kept):
    offload = plan("qwen3:30b-a3b", card(7100), 4096, **options)[0].target.offload
    assert (offload.layers, offload.cpu_experts) == (layers, kept)


def test_a_worker_takes_target_layers_and_never_the_draft(plan):
    worker = Device("RPC0", "far", 16 * GIB, 16 * GIB, remote=True)
    machine = dataclasses.replace(card(5700), devices=(worker, *card(5700).devices))
    chosen, _ = plan("gemma3:12b", machine)
    assert [device.name for device, _ in chosen.target.offload.shares] == ["RPC0", "GPU"]
    assert chosen.target.offload.layers == 49
    # The card would have to hand layers to the worker to hold it.
    assert chosen.drafts[0].offload.shares == ()


def test_every_other_choice_has_its_reason(request_for):
    plans = place(
        request_for("qwen3:8b"), [request_for("qwen3:0.6b", required=False)], MACHINES["8 GB"]
    )
    told = {each.choice: each for each in explain.alternatives(plans)}
    assert told["no draft model"].why_not == "slower"
    assert told["no draft model"].time > 1.5
    assert "kv_type q8_0" in told["a context of 8,192"].why_not
    assert told["a context of 32,768"].why_not == "slower"
    assert "a context of 4,096" not in told


@settings(max_examples=20)
@given(
    st.sampled_from(["qwen3:4b", "qwen3:8b", "gemma3:12b", "qwen3:30b-a3b"]),
    st.lists(st.integers(0, 14_000), min_size=1, max_size=2),
    st.sampled_from([None, 3000, 16384]),
)
def test_no_device_is_overfilled_and_no_automatic_draft_costs_the_target(plan, name, free, context):
    gpus = tuple(Device(f"GPU{n}", "", mib * MIB, mib * MIB) for n, mib in enumerate(free))
    machine = dataclasses.replace(card(0), devices=gpus)
    drafted, alone = (plan(name, machine, context, draft)[0] for draft in ("auto", None))
    for gpu in gpus:
        used = sum(
            placement.memory().get(gpu, 0) for placement in (drafted.target, *drafted.drafts)
        )
        assert used <= max(0, gpu.free - GIB)
    ours, before = drafted.target, alone.target
    assert ours.offload.layers >= before.offload.layers
    assert ours.offload.cpu_experts <= before.offload.cpu_experts
    assert ours.estimate.cache.kv_type == before.estimate.cache.kv_type
    assert cost_model.pass_seconds(ours)[0] <= cost_model.pass_seconds(before)[0] + 1e-9


def test_a_target_on_a_worker_keeps_its_draft_here(plan):
    worker = Device("RPC0", "far", 16 * GIB, 16 * GIB, remote=True)
    chosen, _ = plan("qwen3:4b", dataclasses.replace(cpu(16, 12), devices=(worker,)), context=4096)
    assert outcome(chosen) == "37 layers, 4096, draft on CPU"


@pytest.mark.parametrize(
    ("machine", "blocks", "told"),
    [
        (card(11_200), 5, "37 layers, 16384"),
        (card(7_100), 5, "37 layers, 4096"),
        (card(3_700), 5, "9 layers, 8192"),
        (card(7_100), 20, "takes GPU memory that the target needs"),
        (cpu(16, free=12), 5, "0 layers, 8192"),
        (cpu(16, free=6), 5, "too little memory"),
    ],
)
def test_a_head_lies_with_the_output_layer_and_stays_where_it_pays(
    request_for, machine, blocks, told
):
    """Its blocks are like the target's. DFlash has five."""
    bare = request_for("qwen3:8b")
    sizes = bare.estimate
    kv_spec = dataclasses.replace(sizes.kv_spec, values=sizes.kv_spec.values * blocks / 36)
    head = dataclasses.replace(
        sizes, blocks=sizes.blocks[:blocks], output=0, embeddings=0, tied=0, kv_spec=kv_spec
    )
    target = dataclasses.replace(bare, estimate=dataclasses.replace(sizes, head=head))
    assert told in (why_not_head(target, bare, machine) or outcome(place(target, (), machine)[0]))


def test_a_gpu_keeps_room_to_prefill_what_stays_on_the_cpu(plan):
    """Qwen3-8B's largest matrix has 39.4 MiB, and a layer's cache 16. An expert stack has 157.5."""

    def beside_the_layers(name, machine):
        placement = plan(name, machine, 4096, draft=None, may_quantise_kv=False)[0].target
        estimate, offload = placement.estimate, placement.offload
        layers = sum(estimate.layers[-offload.layers :])
        layers -= sum(estimate.experts[: offload.cpu_experts])
        return (placement.memory()[machine.devices[0]] - layers - estimate.compute) / MIB

    assert beside_the_layers("qwen3:8b", MACHINES["4 GB"]) == 39.375 + 16
    assert beside_the_layers("qwen3:30b-a3b", MACHINES["8 GB"]) == 157.5
    assert beside_the_layers("qwen3:8b", MACHINES["12 GB"]) == 0


@pytest.mark.parametrize(
    ("machine", "place", "expected"),
    [
        ("16 GB", "GPU", "37 layers, 16384, draft on GPU"),
        ("12 GB", "GPU", "37 layers, 8192, draft on GPU"),
        ("8 GB", "CPU", "37 layers, 4096, draft on GPU"),
    ],
)
def test_a_projector_gets_the_gpu_only_at_the_cost_of_a_long_context(
    plan, machine, place, expected
):
    blind, _ = plan("qwen3:8b", MACHINES[machine])
    chosen, _ = plan("qwen3:8b", MACHINES[machine], projector=1700 * MIB)
    assert (chosen.projector_place, outcome(chosen)) == (place, expected)
    assert chosen.on_devices()["GPU"] <= MACHINES[machine].devices[0].free - GIB
    assert chosen.host - blind.host == (1700 * MIB if place == "CPU" else 0)


def test_a_projector_counts_in_main_memory_but_refuses_no_model(plan):
    assert outcome(plan("qwen3:4b", cpu(16, 5), draft=None)[0]) == "0 layers, 8192"
    for machine in (cpu(16, 5), cpu(4, 4)):
        chosen, _ = plan("qwen3:4b", machine, draft=None, projector=2 * GIB)
        assert outcome(chosen) == "0 layers, 4096"


@pytest.mark.parametrize(
    ("free", "context", "told"),
    [
        (11, 8192, ""),
        (5, 4096, "Only 5.4 GB of memory is free, so qwen3:8b starts with a context of 4,096"),
        (4, 4096, "qwen3:8b needs 5.8 GB and 4.3 GB is free, so the machine may swap"),
    ],
)
def test_a_mac_that_is_short_of_memory_says_what_that_costs(plan, free, context, told):
    chosen, said = plan("qwen3:8b", unified(16, 32 / 3, free=free), draft=None)
    assert chosen.target.estimate.cache.size == context
    assert told in said if told else not said


def test_a_context_that_is_short_for_another_reason_is_not_blamed_on_free_memory(plan):
    chosen, told = plan("qwen3:4b", cpu(8, 3.5), draft=None)
    assert (outcome(chosen), told) == ("0 layers, 4096", "")


def test_a_grid_format_is_slower_on_the_cpu_though_it_is_smaller(tmp_path):
    def seconds(quant, offload):
        shape = dataclasses.replace(SHAPES["qwen3:0.6b"], quant=quant, vocabulary=1024)
        path = hollow_model(tmp_path / f"{quant}-{offload.layers}", shape)
        first = ContextSettings(512, 1, "f16", None, True, 1)
        estimate = memory_estimate.measure(path, first, 512, None, for_gpu=False)
        return cost_model.pass_seconds(ModelPlacement(estimate, offload))[0]

    on_gpu = Offload(((card(20_000).devices[0], 29),))
    assert seconds("iq3_s", Offload()) > 1.3 * seconds("q4_k_m", Offload())
    assert seconds("iq3_s", on_gpu) < seconds("q4_k_m", on_gpu)
