import json

from transformers import PreTrainedTokenizerFast

from amdllm.models.tiny_config import CHAT_TEMPLATE, END, word_tokenizer
from benchmarks.generation import parse_arguments, print_summary, rollouts_of


def test_no_replayed_prompt_comes_again_after_the_warm_up_or_a_rollout(tmp_path):
    words = [f"w{number}" for number in range(500)]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=word_tokenizer(words), eos_token=END)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    (file := tmp_path / "responses.jsonl").write_text(json.dumps({"prompt": "w1 w2 w3", "responses": ["w1", "w3 w4"]}))
    argv = ["qwen-1.5b", "--tokenizer", str(tmp_path), "--responses", str(file), "--rollouts", "2"]
    rollouts = rollouts_of(parse_arguments(argv))
    assert [len(requests) for requests in rollouts] == [64, 64, 64]
    assert len({tuple(prompt) for requests in rollouts for prompt, _ in requests}) == 3 * 32


def test_speeds_are_over_all_rollouts_and_against_the_fastest_vllm(capsys):
    drafts = {"drafted": 40, "accepted": 20}
    results = {
        "vllm": [{"tokens": 100, "seconds": 4}, {"tokens": 100, "seconds": 4}],
        "vllm+ngram3": [{"tokens": 100, "seconds": 1}, {"tokens": 100, "seconds": 3}],
        "amdllm": [{"tokens": 100, "seconds": 1}, {"tokens": 200, "seconds": 3} | drafts],
    }
    print_summary(results)
    assert capsys.readouterr().out.splitlines() == [
        "vllm: 25 tokens/s, 0.50 times the fastest vLLM",
        "vllm+ngram3: 50 tokens/s, 1.00 times the fastest vLLM",
        "amdllm: 75 tokens/s, 1.50 times the fastest vLLM, 50% of draft tokens kept",
    ]
