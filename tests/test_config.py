import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cigt_tf.config import Config, dump_config, list_presets, load_config
from cigt_tf.config.loading import parse_overrides
from cigt_tf.errors import CigtError
from tests.helpers import ROOT, run_failing_command, run_python


@pytest.mark.parametrize("preset", list_presets())
def test_a_dumped_config_loads_as_itself(preset, tmp_path):
    (tmp_path / "config.yaml").write_text(dump_config(load_config(preset)))
    assert load_config(tmp_path / "config.yaml") == load_config(preset)


@given(st.floats(1e-9, 1e3), st.sampled_from(["{!r}", "{:.17e}"]))
def test_numbers_are_read_however_they_are_typed(rate, form):
    overrides = parse_overrides([f"training.learning_rate={form.format(rate)}"])
    assert load_config("mnist_paper", overrides).training.learning_rate == rate


def test_an_override_changes_one_place_of_an_alias(tmp_path):
    text = "dataset: mnist\nnetwork: {blocks: [&a {layers: [{type: dense, width: 3}]}, *a]}"
    (tmp_path / "a.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    overrides = parse_overrides(["network.blocks.1.layers.0.width=9", "routing.weight=1e-3"])
    config = load_config(tmp_path / "a.yaml", overrides)
    assert [block.layers[0].width for block in config.network.blocks] == [3, 9]
    assert config.routing.weight == 0.001


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--epoch=3", "no flag --epoch. Did you mean '--epochs'"),
        ("--epochs=many", "--epochs"),
        ("--epochs=0", "training.epochs: should be greater than or equal to 1, but is 0"),
        ("--variant=slimm", "Did you mean 'slim'"),
        ("--config=fashion_mnist_papr", "Did you mean 'fashion_mnist_paper'"),
        ("--config=absent.yaml", "no preset or file 'absent.yaml'"),
        ("--dataset=fashon_mnist", "Did you mean 'fashion_mnist'"),
        ("--dataset=absent/photos.npz", "photos.npz"),
        (
            "--set=training.learning_rat=1",
            "unknown key 'learning_rat'. Did you mean 'learning_rate'",
        ),
        ("--set=trainig.epochs=1", "Did you mean 'training'"),
        ("--set=routing.weight=.nan", "routing.weight: should be a finite number"),
        ("--set=routing.weight=yes", "routing.weight: should be a number"),
        ("--set=network.blocks.0.units=2", "first block must have 1 unit"),
        ("--set=network.blocks.9.units=2", "count from 0 to 2"),
        ("--set=network.blocks.0.layers.0.type=convv", "Did you mean 'conv'"),
        ("--set=network.blocks.0.layers.0.size=4", "network.blocks.0.layers.0.size: should be odd"),
        ("--set=seed", "key.path=value"),
        ("--set=data.image_size=1024", "data.image_size"),
        (
            "--set=network.blocks.2.layers=[&a {type: conv, filters: 9999}, *a]",
            "limit is 250,000,000",
        ),
        ("--resume", "needs --run_dir"),
        ("--init_from=absent", "no run directory"),
        ("--set=init_from=2024", "no run directory 2024"),
        ("--config=photos", "Give --dataset"),
        ("--dataset=", "dataset"),
        ("stray", "'stray' is not expected"),
    ],
)
def test_an_invalid_argument_is_named_and_leaves_nothing(
    argument, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert message in run_failing_command(capsys, "train", argument)
    assert not list(tmp_path.iterdir())


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "'seed' is set twice .line 2."),
        ("seed: [", "cannot be read as a config"),
        ("", "should contain settings"),
        ("dataset: mnist", "network: it is missing"),
        ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        pytest.param(BOMB, "more than 200,000 values", id="aliases"),
    ],
)
def test_a_bad_file_is_rejected(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(CigtError, match=message):
        load_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["train", "--epochs=0"]])
def test_help_and_config_errors_do_not_load_tensorflow(arguments):
    script = f"""
import contextlib, sys
from cigt_tf.cli import main
with contextlib.suppress(SystemExit):
    main({arguments})
print("tensorflow" in sys.modules)
"""
    assert run_python("-c", script).stdout.split()[-1] == "False"


@pytest.mark.parametrize(
    "section", ["data", "augment", "routing", "training", "teacher", "network"]
)
def test_the_manual_has_a_row_for_each_setting_with_its_default(section):
    manual = (ROOT / "docs" / "configs.md").read_text()
    table = re.search(rf"(?s)### {section}\n.*?\| Key \|(.*?)\n\n", manual)[1]
    rows = dict(re.findall(r"(?m)^\| `(\w+)` \| ?(.*?) ?\|", table))
    fields = Config.model_fields[section].annotation.model_fields
    assert rows.keys() == fields.keys()
    for key, field in fields.items() if "Default" in table else ():
        if isinstance(field.default, str | float | int):
            assert yaml.safe_load(rows[key].strip("`")) == field.default
