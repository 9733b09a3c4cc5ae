"""`swarm export` of a Task."""

import csv
import json
import runpy
import sys
from functools import partial

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers

import swarm
from swarm.cli import weights
from swarm.recipes import export
from swarm.storage.run_dir import RunDir
from tests import hf, tasks
from tests.manual.reader import distilbert_on_the_hub
from tests.processes import ROOT

TOKENS = torch.randint(5, 400, (16, 6), generator=torch.Generator().manual_seed(0))
TOKENIZER = None  # a test sets it
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture
def base(tmp_path):
    return str(distilbert_on_the_hub(tmp_path))


@pytest.fixture
def exported(fleet, tmp_path, monkeypatch):
    """Exports a Task that the run was given as an object."""

    def run(task, name, merge=False, dtype=None):
        monkeypatch.setattr(sys.modules[tasks.__name__], "exported", task, raising=False)
        weights.export(str(fleet.run_dir), str(tmp_path / name), merge, dtype, None, "tests.tasks:exported")
        return tmp_path / name

    return run


def classifying(model):
    def loss(model, tokens):
        return model(input_ids=tokens, labels=tokens[:, 0] % 2).loss

    return swarm.Task(model=model, data=TOKENS, loss=loss)


def with_lora(base):
    return peft.get_peft_model(
        CLASSIFIER.from_pretrained(base), peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"])
    )


def trained(fleet, task):
    fleet.train(task, 1, steps=8, batch_size=4)
    model = task.model()
    model.load_state_dict(safetensors.torch.load_file(RunDir(fleet.run_dir).final_model))
    return model.eval()


def assert_same_logits(one, other):
    torch.testing.assert_close(one(input_ids=TOKENS).logits, other(input_ids=TOKENS).logits)


def test_an_adapter_alone_merged_and_rounded(fleet, base, exported, capsys):
    model = trained(fleet, task := classifying(partial(with_lora, base)))
    adapter = exported(task, "adapter")
    assert "wrote the adapter, without a tokenizer," in capsys.readouterr().out
    assert_same_logits(model, peft.PeftModel.from_pretrained(CLASSIFIER.from_pretrained(base), adapter))
    assert_same_logits(model, CLASSIFIER.from_pretrained(exported(task, "merged", merge=True)))
    assert CLASSIFIER.from_pretrained(exported(task, "half", merge=True, dtype="bf16")).dtype == torch.bfloat16


def test_an_adapter_that_would_lack_trained_weights_is_refused(fleet, base, exported, tmp_path):
    def unfrozen():
        model = with_lora(base)
        model.distilbert.embeddings.LayerNorm.requires_grad_(True)
        return model

    model = trained(fleet, task := classifying(unfrozen))
    with pytest.raises(swarm.UsageError, match=r"also trained \S+LayerNorm.weight.*give --merge"):
        exported(task, "out")
    assert_same_logits(model, CLASSIFIER.from_pretrained(exported(task, "out", merge=True)))


@pytest.mark.parametrize("modules_to_save", [["1"], None])
def test_an_adapter_must_hold_the_statistics_that_the_run_has_changed(fleet, exported, modules_to_save):
    def base():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(tasks.WIDTH, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))

    def adapted():
        return peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=modules_to_save))

    model, inputs = trained(fleet, task := tasks.regression(adapted)), torch.ones(2, tasks.WIDTH)
    if modules_to_save:
        torch.testing.assert_close(peft.PeftModel.from_pretrained(base(), exported(task, "out"))(inputs), model(inputs))
    else:
        with pytest.raises(swarm.UsageError, match=r"also changed \S+running_mean.*modules_to_save"):
            exported(task, "out")


class OnTheHub(torch.nn.Sequential, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self):
        super().__init__(*tasks.mlp())


def test_any_model_with_save_pretrained_and_a_task_whose_data_has_changed(fleet, exported, caplog):
    model = trained(fleet, task := tasks.regression(OnTheHub))
    torch.testing.assert_close(OnTheHub.from_pretrained(exported(task, "out")).state_dict(), model.state_dict())
    assert "other data" not in caplog.text
    exported(swarm.Task(OnTheHub, tasks.regression_data(512, 7), task.loss), "other")
    assert "other data" in caplog.text


def test_where_there_is_no_folder_to_write_the_error_leads_to_the_weights(fleet, exported, tmp_path):
    fleet.start(task := tasks.regression()).stop()
    run, out = RunDir(fleet.run_dir), tmp_path / "out"
    with pytest.raises(swarm.UsageError, match=r"name it with --task.*final.model\.safetensors"):
        weights.export(str(run.path), str(out), False, None, None)
    with pytest.raises(swarm.UsageError, match=r"Sequential has none.*final.model\.safetensors"):
        exported(task, "out")
    record = json.loads(run.record_file.read_text())
    record["settings"]["own_loop"] = True
    run.record_file.write_text(json.dumps(record))
    for command in (
        partial(exported, task, "out"),
        partial(weights.evaluate_run, run, None),
        partial(weights.sample, run, "", 1, 1.0, 0),
    ):
        with pytest.raises(swarm.UsageError, match=r"--own-loop never has.*final.model\.safetensors"):
            command()
    assert not out.exists()


def test_the_tokenizer_is_the_one_that_the_task_uses(tmp_path, monkeypatch):
    tokenizer, other = hf.tokenizer(tmp_path / "one"), hf.tokenizer(tmp_path / "other")

    class Texts(list):
        def __getitem__(self, index):
            return tokenizer("text")

    def found(data=(0,), collate=None):
        return export._tokenizer(swarm.Task(tasks.mlp, data, tasks.squared_error, collate=collate))

    monkeypatch.setitem(globals(), "TOKENIZER", tokenizer)
    for collate in (
        lambda texts: [TOKENIZER(text) for text in texts],
        lambda texts: tokenizer(texts),
        partial(tokenizer),
        transformers.DataCollatorWithPadding(tokenizer),
    ):
        assert found(collate=collate) is tokenizer
    assert found(Texts()) is tokenizer
    assert found() is found(collate=lambda texts: (tokenizer(texts), other(texts))) is None


@pytest.fixture
def example_rows(tmp_path, monkeypatch):
    """The rows that examples/distilbert.py takes from a file with these bytes."""

    def read(content):
        (tmp_path / "texts.csv").write_bytes(content)
        return sorted(runpy.run_path(str(ROOT / "examples/distilbert.py"))["rows"])

    monkeypatch.setenv("TEXTS_CSV", str(tmp_path / "texts.csv"))
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: None)
    return read


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"fine, thanks",café\nawful,bad\n',
        "\ufeffText;Label;\r\nfine, thanks;café;\r\n;;\r\nawful;bad;\r\n",
        "id\tlabel\ttext\n1\tcafé\tfine, thanks\n2\tbad\tawful",
        '\ntext, label\n "fine, thanks", cafe\u0301 \n  \ntext, label\nawful , bad\n',
    ],
)
def test_the_distilbert_example_reads_a_table_as_people_save_it(example_rows, content):
    assert example_rows(content.encode()) == [("awful", "bad"), ("fine, thanks", "café")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,label\ncaf\xe9,good\n", "not UTF-8"),
        (b"Reviews\ntext,label\n", r"first row .* \['Reviews'\]"),
        (b"text,label\nawful,bad\nfine, thanks,good\n", "line 3 .* too many cells"),
        (b'text,label\n"awful,bad\n"fine",good\n', "line 3 .* quotes"),
        (b"text,label\n\nawful\n", "line 3 .* no label"),
        (b"text,label\nawful,bad\npoor,Bad\n", "line 3 .* 'Bad', after 'bad'"),
    ],
)
def test_the_distilbert_example_names_what_is_wrong_with_a_table(example_rows, content, message):
    with pytest.raises(swarm.UsageError, match=message):
        example_rows(content)


@pytest.mark.long
def test_the_distilbert_example_on_a_tiny_model_and_a_csv_file(shell, base, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    rows = [(f"{word}, {number}", word) for number in range(100) for word in ("the class", "a list")]
    with (tmp_path / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    environment = {"TEXTS_CSV": "texts.csv", "HF_HUB_CACHE": str(tmp_path / "hub")}
    settings = ["--config=examples/distilbert.toml", "--workers=1", "--lr=3e-3", "--epochs=1000", "--eval-every=40"]
    assert "finishing early" in shell.swarm("train", *settings, **environment).ends()
    told = shell.swarm("export", "runs/distilbert", "out", **environment).ends()
    assert "using the best weights, with accuracy 1 at step" in told
    texts, labels = zip(*rows, strict=True)
    classify = transformers.pipeline("text-classification", str(tmp_path / "out"))
    assert tuple(each["label"] for each in classify(list(texts))) == labels
