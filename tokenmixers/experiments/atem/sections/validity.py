"""How the rates were obtained, how well estimates match real files, and warnings about the results."""

from itertools import chain

from tokenmixers.experiments.atem.sections.report_data import ReportData
from tokenmixers.experiments.report import Section, Table
from tokenmixers.experiments.results import JsonObject
from tokenmixers.utils.lists import format_truncated_list

MAX_EXPECTED_SIZE_ERROR = 0.01


def create_warning_sections(data: ReportData) -> list[Section]:
    warnings = list(data.results.get("warnings", []))
    warnings += [f"{name}: {text}" for name, overlay in data.overlays.items() for text in overlay.get("warnings", [])]
    records = (clip for point in chain(data.results["runs"], *data.anchors.values()) for clip in point["clips"])
    if names := {clip["name"]: None for clip in records if clip.get("identical_planes")}:
        warnings.append(
            f"Some frames of {format_truncated_list(names)} have a plane that a mixer or an anchor decodes without any "
            "error. It counts as 100 dB, which inflates the mean PSNR."
        )
    errors = {mixer: check["size_error"] for mixer, check in _summarize_checks(data).items()}
    if mixers := [mixer for mixer, error in errors.items() if abs(error) > MAX_EXPECTED_SIZE_ERROR]:
        warnings.append(
            f"For {', '.join(mixers)}, an estimated size is more than {MAX_EXPECTED_SIZE_ERROR:.0%} from that of "
            "the real files. --rate files measures every frame."
        )
    return [Section("Warnings", warnings)] if warnings else []


def create_check_sections(data: ReportData) -> list[Section]:
    data.summary["checks"] = checks = _summarize_checks(data)
    if not data.is_estimate:
        return [Section("Real files", ["Rates are measured on bitstreams, each of which was decoded and verified."])]
    rows = [
        [mixer, str(check["files"]), f"{check['size_error']:+z.2%}", f"{check['psnr_error']:+z.3f}"]
        for mixer, check in checks.items()
    ]
    sample = next(run["checks"] for run in data.results["runs"] if "checks" in run)
    clips = format_truncated_list(f"{check['frames']} frames of {check['name']}" for check in sample)
    note = (
        "The mixers' rates are estimates: each is the model's own count of bits, plus the headers. The anchors' rates "
        f"are real. To check the estimates, every model encoded, decoded and verified the first {clips} at its "
        "lowest and highest rate. The table gives the largest error of an estimate against its file."
    )
    return [Section("Real files", [note, Table(["mixer", "files", "size error", "PSNR error dB"], rows)])]


def _summarize_checks(data: ReportData) -> dict[str, JsonObject]:
    """Return each mixer's count of sample files, and the largest errors of their estimates."""
    summary = {}
    for mixer, runs in data.runs.items():
        if checks := [check for run in runs for check in run.get("checks", [])]:
            size_error = max((check["estimated_bytes"] / check["bytes"] - 1 for check in checks), key=abs)
            psnr_error = max((check["estimated_psnr"] - check["psnr"] for check in checks), key=abs)
            summary[mixer] = {"files": len(checks), "size_error": size_error, "psnr_error": psnr_error}
    return summary
