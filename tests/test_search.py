"""Training to a budget."""

import numpy as np
import pytest

import cigt_tf
from cigt_tf.config import load_config
from cigt_tf.config.budget import Budget
from cigt_tf.search import trials
from cigt_tf.search.candidates import list_family_groups
from tests.helpers import (
    TINY,
    assert_same_result,
    conv,
    dense,
    run_failing_command,
    write_config,
    write_patterns,
)

NETWORK = {
    "tied": True,
    "blocks": [
        {"layers": [conv(16, pool=2)]},
        {"units": 2, "layers": [conv(32, pool=2), dense(32)]},
    ],
}


@pytest.fixture
def config(tmp_path):
    dataset = str(write_patterns(tmp_path / "data.npz"))
    return write_config(tmp_path, TINY | {"dataset": dataset, "network": NETWORK})


def count_macs(width, units):
    first, second = round(16 * width / 4) * 4, round(32 * width / 4) * 4
    router = 16 * first * units * (units > 1)
    return 64 * 9 * first + router + 16 * 9 * first * second + 4 * second * second + 3 * second


def test_sizes_are_read_in_decimal_and_binary_units():
    assert [
        Budget.parse(None, None, size=text).size_bytes for text in ("2MB", "2 mib", "300kB")
    ] == [2e6, 2**21, 3e5]
    assert (
        str(Budget.parse("0.2ms", "2M", size="1.5MB"))
        == "--latency=200us --macs=2000000 --size=1500kB"
    )


def test_the_best_trial_wins_at_the_largest_width_and_its_config_repeats_it(
    config, tmp_path, monkeypatch
):
    seen, fit_network = [], trials.fit_network

    def fit_and_break_the_unrouted(settings, data):
        network = fit_network(settings, data)
        seen.append((settings.variant, network.count_macs(), data.train.digests))
        if settings.variant == "slim":
            network.set_weights([0 * weight for weight in network.get_weights()])
        return network

    monkeypatch.setattr(trials, "fit_network", fit_and_break_the_unrouted)
    run = cigt_tf.train(config=config, epochs=20, macs=count_macs(0.7, 1), run_dir=tmp_path / "run")
    assert [item[:2] for item in seen] == [
        ("slim", count_macs(0.7, 1)),
        ("cigt", count_macs(0.5, 2)),
    ]
    assert run.metrics()["macs_per_image"] == count_macs(0.5, 2)
    test_digests = run.read_arrays("split_index.npz")["test_digests"]
    assert not any(np.isin(digests, test_digests).any() for _, _, digests in seen)
    assert_same_result(
        cigt_tf.train(config=run.path / "config.yaml", run_dir=tmp_path / "again"), run
    )


def test_the_minimum_size_is_met_by_the_exported_file(config, tmp_path, capsys):
    flags = [f"--config={config}", "--variant=cigt", f"--run_dir={tmp_path / 'run'}"]
    message = run_failing_command(capsys, "train", *flags, "--size=1kB")
    assert not (tmp_path / "run").exists()
    minimum = message.partition("The minimum is --size=")[2].strip(".\n")
    run = cigt_tf.train(config=config, variant="cigt", size=minimum, run_dir=tmp_path / "run")
    size_bytes = cigt_tf.export_run(run, quantize="int8").files[-1].size_bytes
    assert 0 <= Budget.parse(None, None, size=minimum).size_bytes - size_bytes < 3500


def test_a_backbone_is_varied_in_depth_and_size_unless_the_user_fixed_one():
    def list_settings(fixed):
        groups = list_family_groups(load_config("pretrained", fixed), 224, fixed)
        return [tuple(candidate.overrides.values()) for (family,) in groups for candidate in family]

    assert list_settings({"data.image_size": 224}) == [
        (224, 5, 3),
        (224, 4, 3),
        (224, 3, 2),
        (224, 2, 1),
    ]
    assert {item[1:] for item in list_settings({"network.backbone.stages": 4})} == {(4, 3)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--size=2"], "--size should be a positive amount, such as 2MB"),
        (["--macs=1M", "--variant=thick"], "cannot be used with the variants"),
        (["--macs=10"], "The minimum is --macs="),
    ],
)
def test_an_invalid_budget_is_named(flags, message, config, capsys):
    assert message in run_failing_command(capsys, "train", f"--config={config}", *flags)
