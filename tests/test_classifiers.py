"""Reward models and sequence classifiers: training equals stock transformers', and what is saved loads there."""

import io
import json
import logging
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

import preference_runs
import tiny
from ftswift import sft_main
from preference_runs import pair_rows, write

slow = pytest.mark.slow
Classifier = transformers.AutoModelForSequenceClassification
TEXTS = [f"Colour of {thing}" + " please" * number for number, thing in enumerate(tiny.COLOURS)][:6]
PROBLEMS = {
    "single_label_classification": (3, lambda number: number % 3),
    "multi_label_classification": (3, lambda number: [each for each in range(3) if number >> each & 1]),
    "regression": (1, lambda number: number / 4),
}


def save_bert(folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=tiny.VOCABULARY, pad_token_id=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes
    )
    transformers.BertForPreTraining(config).save_pretrained(folder)
    tiny.tokenizer(None).save_pretrained(folder)
    return folder


def save_deberta(folder):
    """Its classifier has a new pooler, beside the layer that PEFT knows."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.DebertaV2Config(vocab_size=tiny.VOCABULARY, pooler_hidden_size=16, **sizes)
    transformers.DebertaV2ForMaskedLM(config).save_pretrained(folder)
    tiny.tokenizer(None).save_pretrained(folder)
    return folder


ENCODERS = {"bert": save_bert, "deberta": save_deberta}


def stock_inputs(tokenizer, chats):
    if not tokenizer.chat_template:
        return tokenizer([chat[0]["content"] for chat in chats], padding=True, return_tensors="pt")
    is_question = chats[0][-1]["role"] == "user"
    return tokenizer.apply_chat_template(chats, add_generation_prompt=is_question, padding=True, return_tensors="pt")


def classifier_flags(model, problem, tmp_path):
    count, label_of = PROBLEMS[problem]
    rows = [{"messages": tiny.chat(text), "label": label_of(number)} for number, text in enumerate(TEXTS)]
    words = ["--model", model, "--dataset", write(tmp_path / "rows.jsonl", rows), "--output_dir", tmp_path / "out"]
    words += ["--task_type", "seq_cls", "--num_labels", count, "--problem_type", problem, "--report_to", "none"]
    return [*map(str, words), "--logging_steps", "1"]


@slow
@pytest.mark.parametrize(
    ("kind", "problem", "more"),
    [
        *(("llama", problem, "") for problem in PROBLEMS),
        ("llama", "single_label_classification", "--token_budget 16"),
        ("llama", "single_label_classification", "--fast_path false --batch_size 2 --gradient_accumulation_steps 3"),
        *((kind, "single_label_classification", "") for kind in ("gpt2", "qwen3", "bert")),
    ],
)
def test_a_classifiers_step_equals_stock_transformers(kind, problem, more, tmp_path, caplog):
    model = save_bert(tmp_path / "model") if kind == "bert" else tiny.save(tmp_path / "model", kind)
    words = [*classifier_flags(model, problem, tmp_path), *more.split()]
    words += ["--sft_type", "full", "--max_steps", "1", "--learning_rate", "0", "--max_grad_norm", "0"]

    with caplog.at_level("INFO", "ftswift"):
        result = sft_main(words, callbacks=[recorder := tiny.StepRecorder()])

    stock, tokenizer = (
        it.from_pretrained(tmp_path / "out/checkpoint-1") for it in (Classifier, transformers.AutoTokenizer)
    )
    labels = [PROBLEMS[problem][1](number) for number in range(len(TEXTS))]
    if problem.startswith("multi"):
        labels = [[float(each in classes) for each in range(3)] for classes in labels]
    output = stock(**stock_inputs(tokenizer, [tiny.chat(text) for text in TEXTS]), labels=torch.tensor(labels))
    output.loss.backward()
    log = result["log_history"][0]
    tiny.assert_same_step((log["loss"], recorder.gradients[0]), (output.loss.item(), tiny.gradients(stock)))
    if problem.startswith("single"):
        assert log["acc"] == pytest.approx((output.logits.argmax(1) == torch.tensor(labels)).float().mean().item())
    assert ("Tuned path: on (no padding, shared prefixes" in caplog.text) == (
        kind != "bert" and "fast_path" not in more
    )


@slow
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        *((kind, "") for kind in ("llama", "qwen3", *ENCODERS)),
        ("llama", "--quantization_bit 4"),
        ("llama", "--use_dora"),
    ],
)
def test_a_reward_adapter_loads_in_peft_and_exports_as_a_stock_classifier(kind, more, cli, tmp_path):
    model = ENCODERS[kind](tmp_path / "model") if kind in ENCODERS else tiny.save(tmp_path / "model", kind)
    data, rows = write("pairs.jsonl", pair_rows(8)), pair_rows(4, seed=1)
    words = ["--model", model, "--dataset", data, "--val_dataset", write("test.jsonl", rows), "--output_dir", "out"]

    cli("rm", *words, "--max_steps", 6, "--learning_rate", 0.01, "--report_to", "none", *more.split())
    exported = cli("export", "--ckpt_dir", "out", "--merge_lora", "true", "--output_dir", "merged")

    *_, logged = (entry for entry in preference_runs.logged("out") if "eval_loss" in entry)
    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    merged, report = Classifier.from_pretrained("merged", output_loading_info=True)
    adapted = PeftModel.from_pretrained(Classifier.from_pretrained(model, num_labels=1), "out/checkpoint-6")
    chats = [row["prompt"] + row["chosen"] for row in rows]
    if kind in ENCODERS:
        chats = [tiny.chat("\n".join(turn["content"] for turn in chat)) for chat in chats]
    for stock in (merged, adapted)[: 1 if "quantization" in more else 2]:
        scores = stock.eval()(**stock_inputs(tokenizer, chats)).logits
        assert scores.mean().item() == pytest.approx(logged["eval_rewards/chosen"], abs=1e-3)
    assert not (report["missing_keys"] or report["unexpected_keys"])
    assert json.loads((tmp_path / "merged/config.json").read_text())["architectures"] == [type(merged).__name__]
    assert ("through PEFT" in exported.err) == (kind in ENCODERS)
    assert "is a classifier" in cli("export", "--ckpt_dir", "out", "--to_gguf", "f16", code=2).err


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"text": "fine", "label": "2"}, "", {"text": "fine", "label": 2}),
        ({"Query": "fine", "Label": 0}, "", {"messages": tiny.chat("fine"), "label": 0}),
        ({"text": "fine", "label": True}, "", {"text": "fine", "label": 1}),
        ({"text": "fine", "stars": "1.0"}, "--columns stars=label", {"text": "fine", "label": 1}),
        (
            {"text": "fine", "label": "[2, 0]"},
            "--problem_type multi_label_classification",
            {"text": "fine", "label": [0, 2]},
        ),
        ({"text": "fine", "label": 3}, "", "number the classes from 0 to 2"),
        ({"text": "fine", "label": "refund"}, "", "number the classes from 0 to 2"),
        ({"text": "fine", "label": [0, 1]}, "", "add --problem_type multi_label_classification"),
        ({"text": "fine", "label": [0, 1, 1]}, "--problem_type multi_label_classification", "names a class twice"),
        ({"text": "fine", "label": 0.5}, "--problem_type regression", "--num_labels is 3"),
        ({"text": "fine", "label": [1, 0]}, "--problem_type multi_label_classification --num_labels 2", "a 0 or 1"),
        ({"text": "fine", "target": 1}, "", "--columns YOURS=label"),
        ({"text": "fine", "intent": "praise", "label": 1}, "", {"text": "fine", "label": 1}),
        ({"sentence": "fine", "label": 1}, "", "--columns YOURS=text"),
        ({"sentence": "fine", "label": 1}, "--columns sentence=text", {"text": "fine", "label": 1}),
        ({"prompt": json.dumps(tiny.chat("fine")), "label": 1}, "", {"messages": tiny.chat("fine"), "label": 1}),
        ({"question": "a", "text": "b", "label": 1}, "", "--columns question=question text=input"),
        ({"text": "a", "text_pair": "b", "label": 1}, "", "--columns text=question text_pair=input"),
        (
            {"text": "a", "text_pair": "b", "label": 1},
            "--columns text=question text_pair=input",
            {"messages": tiny.chat("a\nb"), "label": 1},
        ),
    ],
)
def test_a_label_is_read_or_refused_with_its_cause(cli, row, flags, expected):
    words = ["data", write("rows.jsonl", [row]), "--task_type", "seq_cls", "--num_labels", 3, *flags.split()]
    if isinstance(expected, str):
        assert expected in cli(*words, code=2).err
    else:
        assert tiny.read_lines(cli(*words).out) == [expected]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--task_type seq_cls", "needs --num_labels"),
        ("--num_labels 2", "--num_labels has no effect without --task_type seq_cls"),
        ("--task_type seq_cls --num_labels 2 --train_on last", "--train_on has no effect on a classifier"),
    ],
)
def test_flags_that_describe_no_classifier_are_refused(sft, words, message):
    assert message in sft(*words.split(), code=2).err


@slow
@pytest.mark.parametrize(("problem", "tuner"), [*((problem, "lora") for problem in PROBLEMS), ("regression", "full")])
def test_infer_and_eval_give_the_stock_classifiers_scores(problem, tuner, model_folder, cli, tmp_path, monkeypatch):
    words = [*classifier_flags(model_folder, problem, tmp_path), "--sft_type", tuner, "--system", "Be brief."]
    cli("sft", *words, "--max_steps", 3, "--learning_rate", 0.01, "--val_dataset", "rows.jsonl", "--allow_val_overlap")
    if tuner == "lora":
        cli("export", "--ckpt_dir", "out", "--merge_lora", "true", "--output_dir", "merged")
    folder = "merged" if tuner == "lora" else "out/checkpoint-3"

    answers = tiny.read_lines(cli("infer", "--ckpt_dir", "out", "--val_dataset", "rows.jsonl").out)
    alone = json.loads(cli("infer", "--model", folder, "--prompt", TEXTS[1]).out)
    result = json.loads(cli("eval", "--ckpt_dir", "out").out)

    stock, tokenizer = Classifier.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    scores = stock(**stock_inputs(tokenizer, [tiny.chat(text) for text in TEXTS])).logits  # its template has the system
    torch.testing.assert_close(torch.tensor([row["scores"] for row in answers]), scores, rtol=1e-4, atol=1e-4)
    assert alone == pytest.approx(json.loads(answers[1]["response"]), abs=1e-4)
    *_, logged = (entry for entry in preference_runs.logged("out") if "eval_loss" in entry)
    assert result["mse" if problem == "regression" else "loss"] == pytest.approx(logged["eval_loss"], rel=1e-4)
    assert result.get("exact_match") == pytest.approx(logged.get("eval_acc"))
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{TEXTS[0]}\n{TEXTS[1]}\n"))
    assert tiny.read_lines(cli("infer", "--ckpt_dir", "out").out)[1] == pytest.approx(alone, abs=1e-4)
    assert "cannot be compared" in cli("eval", "--ckpt_dir", "out", "--baseline", "base", code=2).err


@slow
def test_infer_and_eval_score_pairs_and_single_conversations_with_a_reward_model(model_folder, cli):
    data, rows = write("pairs.jsonl", pair_rows(8)), pair_rows(5, seed=1)
    words = ["--model", model_folder, "--dataset", data, "--val_dataset", write("test.jsonl", rows)]
    cli("rm", *words, "--output_dir", "out", "--max_steps", 4, "--learning_rate", 0.01, "--report_to", "none")
    single = write("single.jsonl", [{"messages": row["prompt"] + row["rejected"], "id": 7} for row in rows])

    result = json.loads(cli("eval", "--ckpt_dir", "out", "--val_dataset", "test.jsonl").out)
    pairs = tiny.read_lines(cli("infer", "--ckpt_dir", "out", "--load_dataset_config", "true").out)
    alone = tiny.read_lines(cli("infer", "--ckpt_dir", "out", "--val_dataset", single).out)
    cli("report", "out")
    unpaired = write("unpaired.jsonl", [{"prompt": row["prompt"], "chosen": row["rejected"]} for row in rows])
    unpaired = tiny.read_lines(cli("infer", "--ckpt_dir", "out", "--val_dataset", unpaired).out)

    *_, logged = (entry for entry in preference_runs.logged("out") if "eval_loss" in entry)
    assert (result["loss"], result["acc"]) == pytest.approx(
        (logged["eval_loss"], logged["eval_rewards/accuracies"]), rel=1e-4
    )
    assert [row["score"] for row in alone] == pytest.approx([row["rejected_score"] for row in pairs], abs=1e-4)
    assert [row["correct"] for row in pairs] == [row["score"] > row["rejected_score"] for row in pairs]
    assert [row["score"] for row in unpaired] == [row["score"] for row in alone]
    assert (alone[0]["id"], alone[0]["correct"]) == (7, None)


def card_scores(run, checkpoint, base, capsys):
    """Runs the snippet of a run's card, and returns what it prints."""
    card = Path(run, "README.md").read_text()
    assert "pipeline_tag: text-classification" in card
    snippet = card.partition("```python\n")[2].partition("```")[0]
    exec(snippet.replace("CHECKPOINT_FOLDER", checkpoint).replace("BASE_MODEL_FOLDER", str(base)), {})
    return json.loads(capsys.readouterr().out)


@slow
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_prompt_and_the_cards_snippet_are_read_as_the_texts_in_training(tuner, model_folder, sft, cli, capsys):
    rows = write("rows.jsonl", [{"text": text, "label": 0.5} for text in ("Hello!", *TEXTS)])
    sft("--task_type", "seq_cls", "--num_labels", 1, "--sft_type", tuner, "--max_steps", 1, data=rows)

    from_file, *_ = tiny.read_lines(cli("infer", "--ckpt_dir", "out", "--val_dataset", rows).out)
    prompted = json.loads(cli("infer", "--ckpt_dir", "out", "--prompt", "Hello!").out)

    expected = pytest.approx(from_file["scores"], abs=1e-4)
    assert [prompted] == expected and card_scores("out", "out/checkpoint-1", model_folder, capsys) == expected


@slow
def test_a_reward_model_loads_quietly_has_a_card_and_starts_no_other_method(model_folder, cli, capsys):
    words = ["--dataset", write("pairs.jsonl", pair_rows(4)), "--max_steps", 1, "--report_to", "none"]
    transformers.logging.add_handler(handler := logging.StreamHandler(log := io.StringIO()))
    cli("rm", "--model", model_folder, *words, "--output_dir", "out")
    transformers.logging.remove_handler(handler)

    rows = write("chat.jsonl", [{"messages": tiny.chat("Hello!", "Hello! How can I help?")}])
    (row,) = tiny.read_lines(cli("infer", "--ckpt_dir", "out", "--val_dataset", rows).out)

    assert "LOAD REPORT" not in log.getvalue() and "| rlhf_type | rm |" in Path("out/README.md").read_text()
    assert card_scores("out", "out/checkpoint-1", model_folder, capsys) == pytest.approx([row["score"]], abs=1e-4)
    assert "is a reward model" in cli("dpo", "--adapters", "out", *words, "--output_dir", "other", code=2).err


def test_a_saved_classifier_needs_its_head_and_a_row_that_it_holds(cli, tmp_path):
    classifier = Classifier.from_pretrained(save_bert(tmp_path / "model"))
    classifier.save_pretrained("model")
    rows = write("rows.jsonl", [{"text": "sky " * 600}, {"text": "sky"}])
    words = ["infer", "--model", "model", "--val_dataset", rows]

    assert "line 1: the row has more tokens than the 512" in cli(*words, code=2).err
    assert [row["line"] for row in tiny.read_lines(cli(*words, "--skip_bad_rows").out)] == [2]
    weights = {name: weight for name, weight in classifier.state_dict().items() if "classifier" not in name}
    classifier.save_pretrained("model", state_dict=weights)
    assert "such as classifier.bias" in cli(*words, code=2).err


@slow
def test_a_classifier_starts_from_a_language_models_adapter(sft, cli):
    sft("--max_steps", 2, "--learning_rate", 0.01, "--report_to", "none", "--template_type", "chatml")
    rows = write("rows.jsonl", [{"text": text, "label": 1} for text in TEXTS])
    words = ["--task_type", "seq_cls", "--num_labels", 2, "--max_steps", 1, "--learning_rate", 0, "--report_to", "none"]

    cli("sft", "--adapters", "out", "--dataset", rows, "--output_dir", "classifier", *words)

    before, after = (
        load_file(f"{it}/adapter_model.safetensors") for it in ("out/checkpoint-2", "classifier/checkpoint-1")
    )
    assert after.pop("base_model.model.score.weight").shape[0] == 2
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert json.loads(Path("classifier/sft_args.json").read_text())["ftswift"]["template_type"] == "default-generation"
    assert (
        "--template_type has no effect"
        in sft(*words, "--template_type", "chatml", "--dry_run", "--output_dir", "other", data=rows, code=2).err
    )


def test_pairs_that_differ_only_in_the_rejected_answer_are_not_the_same_test(model_folder, cli):
    Classifier.from_pretrained(model_folder, num_labels=1).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")

    def digest(rejected):
        rows = write("rows.jsonl", [{"prompt": "sky", "chosen": "blue", "rejected": rejected}])
        return json.loads(cli("eval", "--model", "model", "--val_dataset", rows).out)["about"]["rows_digest"]

    assert digest("red") == digest("red") != digest("green")


@pytest.mark.slow
def test_a_classifier_starts_from_an_adapter_with_new_tokens_on_an_untied_model(sft, cli):
    flags = ["--model", tiny.save(Path("untied"), "llama", tie_word_embeddings=False), "--learning_rate", 0.01]
    sft(*flags, "--new_special_tokens", "<tool>", "--report_to", "none")
    rows = write("rows.jsonl", [{"text": text, "label": 1} for text in TEXTS])
    words = ["--task_type", "seq_cls", "--num_labels", 2, "--max_steps", 1, "--learning_rate", 0, "--report_to", "none"]

    cli("sft", "--adapters", "out", "--dataset", rows, "--output_dir", "classifier", *words)

    before, after = (
        load_file(f"{it}/adapter_model.safetensors") for it in ("out/checkpoint-2", "classifier/checkpoint-1")
    )
    (embedding,) = (name for name in before if "embed_tokens" in name)
    assert torch.equal(after[embedding], before[embedding]) and not any("lm_head" in name for name in after)


def save_foreign_adapter(base, labels):
    """As TRL's RewardTrainer or a plain Trainer leaves it: PEFT's two files, and no number of labels."""
    config = LoraConfig(r=2, lora_alpha=3, task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(Classifier.from_pretrained(base, num_labels=labels, pad_token_id=2), config)
    model.save_pretrained("foreign")
    return model.eval()


@slow
@pytest.mark.parametrize(("kind", "labels"), [("llama", 1), ("llama", 3), ("bert", 3)])
def test_another_tools_adapter_scores_and_merges_as_in_peft(model_folder, cli, kind, labels):
    base = model_folder if kind == "llama" else save_bert(Path("bert"))
    model, chats = save_foreign_adapter(base, labels), [tiny.chat(text, "blue")[: 1 + (labels == 1)] for text in TEXTS]
    inputs = stock_inputs(transformers.AutoTokenizer.from_pretrained(base), chats)
    rows = write("rows.jsonl", [{"messages": chat} for chat in chats])

    cli("infer", "--ckpt_dir", "foreign", "--val_dataset", rows, "--result_path", "scores.jsonl")
    cli("export", "--ckpt_dir", "foreign", "--merge_lora", "true", "--output_dir", "merged")

    predictions = tiny.read_lines(Path("scores.jsonl").read_text())
    scores = torch.tensor([[row["score"]] if labels == 1 else row["scores"] for row in predictions])
    with torch.no_grad():
        for logits in (scores, Classifier.from_pretrained("merged")(**inputs).logits):
            torch.testing.assert_close(logits, model(**inputs).logits, rtol=0, atol=1e-4)


@slow
def test_another_tools_reward_model_trains_on_as_one_and_as_nothing_else(model_folder, cli):
    save_foreign_adapter(model_folder, 1)
    once = ["--max_steps", 1, "--learning_rate", 0, "--report_to", "none"]
    pairs, texts = write("pairs.jsonl", pair_rows(4)), write("rows.jsonl", [{"text": "Sky", "label": 1}])

    cli("rm", "--model", model_folder, "--adapters", "foreign", "--dataset", pairs, "--output_dir", "out", *once)

    before, after = (load_file(f"{it}/adapter_model.safetensors") for it in ("foreign", "out/checkpoint-1"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    words = ["--adapters", "out", "--task_type", "seq_cls", "--num_labels", 2, "--dataset", texts, *once]
    assert "is a reward model, which only ftswift rm continues" in cli("sft", *words, code=2).err
