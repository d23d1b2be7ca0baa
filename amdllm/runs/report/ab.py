"""An A/B of whole engines."""

from statistics import fmean

from amdllm.runs.report.blocks import Block, Chart, Line, Note, Table, figure
from amdllm.runs.report.record import Record
from amdllm.runs.report.series import Series


def ab(run: Record) -> tuple[dict[str, str], list[Block]]:
    """The headline and the blocks. Until it has finished, result.json is missing or is that of fewer rounds."""
    if run.kind != "ab":
        return {}, []
    with run.reading("result.json"):
        if run.status == "finished" and (arms := run.document("result.json")):
            ratios = {name: arm["ratio"] for name, arm in arms.items() if "ratio" in arm}
            headline = {
                f"{name} / stock": "{value:.3f}x ({low:.3f} to {high:.3f})".format(**r) for name, r in ratios.items()
            }
            rows = [
                [name, figure(arm["tokens_per_s"]), headline.get(f"{name} / stock", ""), str(arm.get("verdict", ""))]
                for name, arm in arms.items()
            ]
            table = Table(["Arm", "Tokens/s", "Against stock (95% interval)", "Verdict"], rows, numeric=(1, 2))
            return headline, [table, _rounds({name: arm["runs"] for name, arm in arms.items()})]
    with run.reading("run.json"):
        if rates := {name: values for name, values in run.state.get("tokens_per_s", {}).items() if values}:
            rows = [[name, figure(fmean(values)), str(len(values))] for name, values in rates.items()]
            table = Table(["Arm", "Tokens/s", "Rounds"], rows, numeric=(1, 2))
            return {}, [Note("There is no verdict until every round has run."), table, _rounds(rates)]
    return {}, []


def _rounds(rates: dict[str, list[float]]) -> Chart:
    lines = [Line.nth(place, name, Series.of(enumerate(rates[name], 1))) for place, name in enumerate(rates)]
    return Chart("Tokens a second", lines, "one start of the engine for each point", "round")
