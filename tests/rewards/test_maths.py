import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from amdllm.rewards import gsm8k
from amdllm.rewards.maths import compute_score

EQUAL = [
    (r"So \boxed{\dfrac{1}{2}}.", r"\frac12"),
    (r"\boxed{0.5}", "50%"),
    (r"\boxed{2\sqrt2}", r"\sqrt{8}"),
    (r"\boxed{(3, \frac{\pi}{2})}", r"\left( 3, \frac{\pi}{2} \right)"),
    (r"\boxed{90}", r"90^\circ"),
    (r"\boxed{Evelyn}", r"\text{Evelyn}"),
    (r"\boxed{x=5}", "5"),
    (r"\boxed{-2, 1}", "1,-2"),
    (r"\boxed{32348}", r"\$32,\!348"),
    (r"\boxed{5.4}", r"5.4 \text{ cents}"),
    (r"\boxed{5}", "5cm"),
    (r"\boxed{7}", "007"),
    (r"\boxed{2ab}", "2ba"),
    (r"\boxed{xy + 2t}", "2t+xy"),
    (r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"),
    (r"\boxed{3}. Wait, no: \boxed{4}", "4"),
    (r"<think>\boxed{3}?</think><answer>4</answer>", "4"),
    ("Answer: 1+x^2", "x^2+1"),
    ("Answer: 1 1/2", "1.5"),
    ("Answer: 0.0000002", "2e-7"),
    ("#### 72 clips", 72.0),
    ("So the total is 1,234.", "1234"),
    ("It is 3.", r"We add $1+2$ and get $\boxed{3}$."),
    ("It is 3.", "Ann has $1 and gets $2 more.\n#### 3"),
    ("Answer: 2", ["1", "2"]),
]
UNEQUAL = [
    (r"\boxed{(2,1)}", "(1,2)"),
    (r"\boxed{[2,5)}", "[2,5]"),
    (r"\boxed{\text{silent}}", r"\text{listen}"),
    (r"\boxed{1, 2, 3, 4}", "4"),
    (r"\boxed{3.14}", r"\pi"),
    (r"\boxed{0.0000001}", "0.0000002"),
    (r"\boxed{2}", "2ab"),
    (r"\boxed{x+4t}", "x+4"),
    (r"<think>\boxed{3}?</think><answer>4</answer>", "3"),
    ("<think>The answer is 3</think>It is 4.", "3"),
    ("Answer: 1+x^2", "1"),
    ("Answer: 1:15", "3:45"),
    ("Answer: 2024-01-02", "2024-02-01"),
    ("The total is -5.", "5"),
    ("", "0"),
]


@pytest.mark.parametrize(("response", "truth"), EQUAL)
def test_an_equal_answer_scores_1(response, truth):
    assert compute_score(response, truth) == 1


@pytest.mark.parametrize(("response", "truth"), UNEQUAL)
def test_any_other_answer_scores_0(response, truth):
    assert compute_score(response, truth) == 0


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor() as threads:
        assert threads.submit(compute_score, r"\boxed{0.25}", r"\frac14").result() == 1


@pytest.mark.parametrize("problems", [100, pytest.param(None, marks=pytest.mark.long)])
def test_both_scorers_agree_with_the_labels_of_gsm8ks_model_solutions(samples, problems):
    for line in (samples / "gsm8k" / "model_solutions.jsonl").read_text().splitlines()[:problems]:
        problem = json.loads(line)
        truth = problem["ground_truth"].rpartition("A: ")[2]
        for answer in (value for value in problem.values() if isinstance(value, dict)):
            assert compute_score(answer["solution"], truth) == answer["is_correct"]
            assert gsm8k.compute_score(answer["solution"], truth)["acc"] == answer["is_correct"]
