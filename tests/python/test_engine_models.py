"""fullbore.Engine gives what plain PyTorch gives on the whole batch."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import fullbore
from modules import around, engine, mlp, on_ranks, plain, regression, results, seed, squared_error, train  # noqa: F401

PIPELINE = {"pp": 2, "schedule": "zb-v", "microbatches": 4}
SHARDED = {"dp": 2, "zero": 3, "microbatches": 2}
BOTH = pytest.mark.parametrize("layout", [PIPELINE, SHARDED], ids=["zb-v", "zero3"])


def check(model, batches, parts=1, **layout):
    expected = plain(model, batches, squared_error, parts)
    train(model, batches, functional.mse_loss, **layout).assert_close(expected)


@pytest.mark.parametrize("layout", [{}, PIPELINE, SHARDED, PIPELINE | SHARDED])
def test_mlp(layout):
    check(mlp(), regression(steps=5), **layout)  # The schedule is planned again with measured costs.


@BOTH
@pytest.mark.parametrize("samples", [7, 3, 1])
def test_a_batch_need_not_divide_or_fill_the_microbatches(layout, samples):
    check(mlp(), regression(samples=samples, steps=2), **layout)


class UNet(nn.Module):
    def __init__(self, ranks=None):
        super().__init__()
        self.down = nn.ModuleList([self.level(1, 4), self.level(4, 6)])
        self.middle = self.level(6, 6)
        self.up = nn.ModuleList([self.level(12, 4), self.level(8, 4)])
        self.out = nn.Conv2d(4, 1, 1)
        for block, rank in zip([*self.down, self.middle, *self.up], ranks or [], strict=False):
            fullbore.placed(block, rank)

    @staticmethod
    def level(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU())

    def forward(self, image):
        x, skips = image, []
        for level in self.down:
            skips.append(level(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for level in self.up:
            skip = skips.pop()
            if x.shape[-2:] != skip.shape[-2:]:
                x = functional.interpolate(x, size=skip.shape[-2:])
            x = level(torch.cat([x, skip], dim=1))
        return image + self.out(x)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        ([0, 0, 0, 1, 1], {"pp": 2, "schedule": "gpipe"}),
        ([0, 0, 0, 1, 1], {"pp": 2, "schedule": "1f1b"}),
        ([0, 0, 0, 1, 1], SHARDED),
        ([0, 1, 1, 1, 0], PIPELINE),
        ([0, 1, 1, 2, 2], {"pp": 3, "schedule": "1f1b", "recompute": True, "offload": "activations"}),
        (None, PIPELINE | SHARDED),
    ],
)
def test_u_net(ranks, layout):
    batches = [batch for size in (8, 9, 8) for batch in regression((1, size, 8), (1, size, 8), steps=1)]
    check(UNet(ranks), batches, **layout)


class Classifier(UNet):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(16, 4), nn.BatchNorm1d(4), nn.Dropout())

    def forward(self, image):
        return self.head(super().forward(image))


SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
WITH_MLP = SIZES | {"intermediate_size": 24}
GROUPED = WITH_MLP | {"head_dim": 8, "num_key_value_heads": 1}


def language_model(kind, **config):
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **config)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(language_model("gpt_neox", **WITH_MLP), config)


def padded_text(steps=2):
    """Each batch is longer than the last. The second microbatch has no labels at all."""
    batches = []
    for length in range(7, 7 + steps):
        ids = torch.randint(50, (8, length))
        mask = (torch.arange(length) < torch.tensor([[9], [3], [5], [4], [9], [9], [2], [6]])).long()
        labels = ids.masked_fill(mask == 0, -100)
        labels[2:4] = labels[5, :3] = -100
        batches.append(({"input_ids": ids, "attention_mask": mask}, labels))
    return batches


def own_loss(model, inputs, labels):
    return model(**inputs, labels=labels).loss


@BOTH
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: language_model("gpt_neox", **WITH_MLP), id="gpt_neox"),
        pytest.param(lambda: language_model("gemma", **GROUPED), id="gemma"),
        pytest.param(lora, id="lora"),
        pytest.param(
            lambda: language_model("gpt2", **SIZES, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0), id="gpt2"
        ),
    ],
)
def test_language_model(make, layout):
    model, batches = make(), padded_text()
    train(model, batches, **layout).assert_close(plain(model, batches, own_loss))


@pytest.mark.parametrize("as_one_block", [False, True])
def test_a_model_may_compute_its_own_loss(as_one_block):
    model, batches = language_model("gemma", **GROUPED), padded_text(steps=1)
    if as_one_block:
        fullbore.placed(model, 0)
    collated = [(transformers.BatchEncoding(inputs | {"labels": labels}),) for inputs, labels in batches]
    layout = SHARDED if as_one_block else PIPELINE
    train(model, collated, **layout).assert_close(plain(model, batches, own_loss))


def test_a_data_loaders_list_is_spread():
    model, (x, y, targets) = nn.Bilinear(3, 5, 4), (torch.randn(8, width) for width in (3, 5, 4))
    batches = [torch.utils.data.default_collate([((x[i], y[i]), targets[i]) for i in range(8)])]
    expected = plain(model, batches, lambda m, pair, wanted: functional.mse_loss(m(*pair), wanted))
    train(model, batches, functional.mse_loss, **SHARDED).assert_close(expected)


def test_an_auxiliary_loss_that_hooks_collect_is_never_dropped():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 1.0, "eos_token_id": 2}
    model = language_model("olmoe", **WITH_MLP, **experts, output_router_logits=True)
    ids = torch.randint(50, (8, 5))
    collated = [({"input_ids": ids, "labels": ids},)]
    with pytest.raises(fullbore.UserError, match="a hook has stored"):
        train(model, collated)
    fullbore.placed(model, 0)
    with pytest.raises(fullbore.UserError, match="auxiliary loss"):
        train(model, [(ids, ids)])
    train(model, collated, **SHARDED).assert_close(plain(model, collated, lambda m, x: m(**x).loss, parts=4))


def test_a_sparse_embedding_trains_as_a_dense_one():
    model = nn.Sequential(nn.EmbeddingBag(9, 8), nn.Linear(8, 4))
    batches = [(torch.randint(9, (8, 3)), torch.randn(8, 4))]
    expected = plain(model, batches, squared_error)
    model[0].sparse = True
    train(model, batches, functional.mse_loss).assert_close(expected)


@pytest.mark.parametrize("layout", [PIPELINE | {"recompute": True, "offload": "activations"}, SHARDED])
def test_evaluation_gives_the_loss_in_eval_mode_and_changes_nothing(layout):
    model = Classifier()
    batches = [(torch.randn(16, 1, 4, 4), torch.randint(4, (16,))) for _ in range(2)]
    images, labels = torch.randn(3, 1, 4, 4), torch.tensor([1, -100, 3])
    models = [copy.deepcopy(model), copy.deepcopy(model)]

    def body(rank):
        own, seen = engine(models[rank], functional.cross_entropy, **layout), []
        for batch in batches:
            seen.append((own.evaluate(images, labels), own.state_dict()))
            own.step(*batch)
        return seen, own.state_dict()

    (seen, last), (others, _) = results(on_ranks(2, body))
    undisturbed = train(model, batches, functional.cross_entropy, **layout)
    torch.testing.assert_close(last, undisturbed.weights, rtol=0, atol=0)
    for (result, weights), (other, _) in zip(seen, others, strict=True):
        model.eval().load_state_dict(weights)
        assert result == other
        assert result.count == 2
        assert result.loss == pytest.approx(functional.cross_entropy(model(images), labels).item(), rel=1e-5)


def masked_error(outputs, targets):
    return (outputs - targets["values"])[targets["valid"]].square().mean()


@pytest.mark.parametrize(
    ("loss_fn", "make_targets", "count_fn"),
    [
        (nn.CrossEntropyLoss(ignore_index=0), lambda: torch.tensor([0, 0, 1, 0, 3, 2, 0, 1]), None),
        (nn.CrossEntropyLoss(torch.tensor([0.5, 1, 2, 7])), lambda: torch.randint(4, (8,)), None),
        (
            lambda outputs, mask: functional.cross_entropy(outputs, mask.long(), ignore_index=255),
            lambda: torch.tensor([255, 255, 1, 255, 3, 2, 0, 1], dtype=torch.uint8),
            None,
        ),
        (
            masked_error,
            lambda: {"values": torch.randn(8, 4), "valid": torch.rand(8, 4) < 0.4},
            lambda targets: targets["valid"].sum(),
        ),
    ],
    ids=["ignored", "weighted", "bytes", "count_fn"],
)
def test_microbatches_weigh_as_much_as_they_have_terms(loss_fn, make_targets, count_fn):
    model, batches = mlp(), [(torch.randn(8, 8), make_targets()) for _ in range(2)]
    expected = plain(model, batches, lambda model, x, targets: loss_fn(model(x), targets))
    train(model, batches, loss_fn, count_fn=count_fn, **SHARDED).assert_close(expected)


class Split(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y, y > 0, 3


class Name(nn.Linear):
    def forward(self, x, mask, factor):
        return {"x": super().forward(x) * factor, "mask": mask, "unused": x.sin(), "nothing": None}


class Join(nn.Linear):
    def forward(self, given):
        return super().forward(given["x"] * given["mask"])


@pytest.mark.parametrize("layout", [{"pp": 3, "schedule": "zb-h1"}, SHARDED])
def test_a_list_passes_tuples_and_dicts(layout):
    chain, batches = [Split(8, 6), Name(6, 6), Join(6, 4)], regression()
    expected = plain(
        nn.ModuleList(chain), batches, lambda m, x, y: functional.mse_loss(m[2](m[1](*m[0](x))), y)
    )
    train(chain, batches, functional.mse_loss, **layout).assert_close(expected)


@BOTH
def test_shared_and_frozen_parameters(layout):
    model = mlp()
    model[6].weight = model[2].weight
    model.insert(8, model[4])
    model[:2].requires_grad_(False)
    model[6].bias.requires_grad_(False)
    check(model, regression(), **layout)


@pytest.mark.parametrize("settings", [{}, {"recompute": True}])
def test_buffers_are_updated_once_a_microbatch(settings):
    model = mlp(nn.BatchNorm1d(16))
    nn.utils.parametrizations.spectral_norm(model[8])  # Its buffers enter the result.
    check(model, regression(samples=32), parts=4, **PIPELINE, **settings)


def divide_by_running_mean(block, x):
    with torch.no_grad():
        block.scale.lerp_(x.abs().mean(dim=0), 0.5)
    return block.linear(x).relu_() / block.scale


def test_a_backward_sees_the_buffer_that_its_forward_saw():
    check(around(divide_by_running_mean), regression(), parts=4, schedule="gpipe", microbatches=4)


def test_autocast_around_a_step_holds_for_the_model():
    model, (inputs, targets) = mlp(), regression()[0]
    with torch.autocast("cpu", torch.bfloat16):
        expected = functional.mse_loss(model(inputs), targets).item()
        assert engine(model, functional.mse_loss, device="cpu").step(inputs, targets).loss == pytest.approx(
            expected
        )


class Scale(nn.Linear):
    def forward(self, x):
        """It cannot run without values."""
        return super().forward(x) * (2 if x.abs().max() > 1e3 else 1)


class Busy(nn.Module):
    """Does between its blocks much of what a forward may."""

    def __init__(self):
        super().__init__()
        self.first = fullbore.placed(nn.Linear(8, 8), 0)
        self.relu = nn.ReLU(inplace=True)
        self.second = fullbore.placed(Scale(8, 8), 1)
        self.recurrent = nn.LSTM(4, 4, batch_first=True)
        self.never_called = nn.Linear(2, 2)
        self.token = nn.Parameter(torch.randn(1, 8))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        shift = torch.ones(8, device=x.device)
        a = self.first(x * shift) + shift
        shift += 1
        self.relu(a)
        with torch.no_grad():
            scale = 1 + a.square().mean(dim=1, keepdim=True)
            self.seen += len(x)
        b = self.second(a + self.token.to(a.device).expand(a.size(0), -1))
        b /= scale
        both = torch.zeros(len(x), 2, 4, device=b.device)
        both[:, 0], both[:, 1] = functional.linear(a + b * shift, self.first.weight).chunk(2, dim=1)
        _, (state, _) = self.recurrent(both)
        return state[0]


@pytest.mark.parametrize("settings", [{"schedule": "1f1b"}, {"schedule": "gpipe", "recompute": True}])
def test_a_forward_may_compute_between_its_blocks(settings):
    check(Busy(), regression(), pp=2, **settings)


@BOTH
def test_bf16_follows_fp32(layout):
    model, batches = language_model("gemma", **GROUPED).bfloat16().float(), padded_text()
    run, expected = train(model, batches, dtype="bf16", **layout), plain(model, batches, own_loss)
    assert {weight.dtype for weight in run.weights.values()} == {torch.bfloat16}
    assert run.losses == pytest.approx(expected.losses, rel=5e-3)
    assert run.norms == pytest.approx(expected.norms, rel=3e-2)
    start = model.state_dict()
    moved = [
        torch.cat([(one.weights[name] - start[name]).flatten() for name in start]) for one in (run, expected)
    ]
    assert functional.cosine_similarity(*moved, dim=0) > 0.98


def test_fp16_scales_the_loss():
    model, batches = mlp(), regression()
    run = train(model, batches, functional.mse_loss, dtype=torch.float16, loss_scale=1024, **PIPELINE)
    run.assert_close(plain(model, batches, squared_error), tolerance=3e-3)
