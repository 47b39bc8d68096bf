"""Time cogmill and its peers in one run, once their logits agree."""

import argparse
import importlib.metadata
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from bench import adapters, cases, constraints, gguf_files, report, speculation, synthetic
from bench.engines import PEERS, Subject, peers_for
from bench.turns import GGUF_LAYOUT, apart, describe, gguf_subject, in_turns, random_subject
from cogmill.options import LoadOptions, cache_home
from cogmill.sources.locate import locate_model

_LAYOUTS = ("gptq", "exl2", "awq", "fp8")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "--model", action="append", default=[], help="your own, in place of random ones; may be repeated"
    )
    parser.add_argument("--shape", choices=synthetic.SHAPES, help="of the random models [7b on CUDA, else toy]")
    parser.add_argument(
        "--layout",
        action="append",
        choices=[*synthetic.LAYOUTS, GGUF_LAYOUT],
        help=f"of the random models; may be repeated [{', '.join(_LAYOUTS)}, or the one that suits the family]",
    )
    parser.add_argument(
        "--gguf",
        nargs="*",
        choices=gguf_files.FILES,
        help="SmolLM2 as llama.cpp quantizes it, in place of random models; with no names, all of these",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs after a warm-up; the median counts")
    parser.add_argument("--skip", action="append", default=[], choices=[*PEERS, "host", "cog"])
    parser.add_argument("--only", action="append", default=[], help="time just the cases with this in their names")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--adapters", action="store_true", help=f"measure the adapter pool instead, on --model or {adapters.MODEL}"
    )
    instead.add_argument(
        "--constraints", action="store_true", help=f"measure a schema's cost instead, on --model or {constraints.MODEL}"
    )
    instead.add_argument(
        "--speculation", action="store_true", help=f"measure drafts instead, on --model or {speculation.MODEL}"
    )
    parser.add_argument("--draft-model", help="for --speculation with --model; it needs the same tokenizer")
    parser.add_argument(
        "--work", type=Path, default=cache_home() / "bench", help="where the models that it makes are kept"
    )
    parser.add_argument("--output", type=Path, default=Path("bench.json"))
    parser.add_argument("--chart", type=Path, help="a PNG to draw")
    args = parser.parse_args()
    if args.draft_model and not args.speculation:
        parser.error("--draft-model needs --speculation")
    args.instead = next((name for name in ("adapters", "constraints", "speculation") if getattr(args, name)), None)
    if args.instead and (args.shape or args.layout or args.chart or args.only or args.gguf is not None):
        parser.error(f"--{args.instead} takes none of --shape, --layout, --gguf, --only and --chart")
    names = [cases.name_of(case) for case in cases.plan(args.device)]
    if unknown := [text for text in args.only if not any(text in name for name in names)]:
        parser.error(f"--only {unknown[0]!r} is in no case's name: {'; '.join(names)}")
    if GGUF_LAYOUT in (args.layout or ()) and args.shape not in (None, "toy", "7b", "8b", "70b"):
        parser.error(f"--layout {GGUF_LAYOUT} is for the Llamas' shapes, and {args.shape} is not one")
    if args.gguf == []:
        args.gguf = list(gguf_files.FILES)
    return args


def subjects(args: argparse.Namespace) -> Iterator[Subject]:
    for name in args.model:
        files = locate_model(name, LoadOptions())
        yield Subject(files.name.rpartition("/")[2], files, args.device)
    for name in args.gguf or ():
        yield gguf_subject(args.work, name, args.device)
    shape = args.shape or ("7b" if args.device == "cuda" else "toy")
    own = synthetic.SHAPES[shape]
    usual = ["mxfp4"] if own.family == "gpt-oss" else _LAYOUTS[:1] if own.experts or own.family else _LAYOUTS
    layouts = args.layout or usual
    for layout in layouts if args.shape or args.layout or not (args.model or args.gguf) else ():
        yield random_subject(args.work, shape, layout, args.device)


def measure(subject: Subject, args: argparse.Namespace, *, first: bool) -> dict[str, cases.Figures]:
    reference, engines = apart(cases.reference_logits, subject), dict[str, cases.Figures]()
    names = [*(peer for peer in peers_for(subject) if peer not in args.skip), "cogmill"]
    for group in [names] if subject.device == "cpu" else [[name] for name in names]:  # a GPU has room for one
        engines |= in_turns(group, subject, reference, args.repeats, args.only)
    ours = engines.pop("cogmill")
    if first and not args.only and subject.files.kind == "safetensors":  # these do not depend on the format
        ours |= {} if "host" in args.skip else apart(cases.host_time, subject) | apart(cases.intake, subject)
        ours |= {} if "cog" in args.skip else apart(cases.through_cog, subject)
    return {"cogmill": ours, **engines}


def measured(args: argparse.Namespace) -> Iterator[tuple[str, dict[str, cases.Figures]]]:
    if not args.instead:
        yield from ((subject.label, measure(subject, args, first=n == 0)) for n, subject in enumerate(subjects(args)))
        return
    if args.adapters:
        for model in args.model or [adapters.MODEL]:
            folder = locate_model(model, LoadOptions()).folder
            figures = apart(adapters.memory, folder, args.device)
            figures |= apart(adapters.rates, folder, args.device, args.repeats)
            yield model.rpartition("/")[2], {"cogmill": figures}
        return
    if args.constraints:
        for model in args.model or [constraints.MODEL]:
            yield model.rpartition("/")[2], {"cogmill": apart(constraints.rates, model, args.device, args.repeats)}
        return
    draft_model = args.draft_model or (None if args.model else speculation.DRAFT_MODEL)
    for model in args.model or [speculation.MODEL]:
        figures = apart(speculation.tokens_a_step, model, None, args.device)
        figures |= apart(speculation.tokens_a_step, model, draft_model, args.device) if draft_model else {}
        yield model.rpartition("/")[2], {"cogmill": figures | apart(speculation.auto_against_off, model, args.device)}


def main() -> None:
    args = arguments()
    packages = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = {
        name: version
        for name, version in packages.items()
        if name.replace("_", "-") in (*PEERS, "cogmill", "torch", "triton", "flash-attn")
    }
    machine, results = describe(args.device), report.Results()
    for label, engines in measured(args):
        results[label] = engines
        record = {"hardware": machine, "versions": versions, "repeats": args.repeats, "results": results}
        args.output.write_text(json.dumps(record, indent=1, ensure_ascii=False))
    report.show(results)
    if args.device == "cuda" and not args.instead:
        report.show_targets(results, machine)
    if args.chart:
        report.chart(results, machine, args.chart)


if __name__ == "__main__":
    main()
