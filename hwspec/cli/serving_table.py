"""Printing a server's benchmark report as a table."""

from __future__ import annotations

from dataclasses import astuple

from rich import box
from rich.console import Console
from rich.table import Table

from hwspec.bench.serving import ServingReport
from hwspec.cli.terminal import visible


def print_serving_report(report: ServingReport) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(visible(f"{report.model} at {report.url}"), soft_wrap=True)
    console.print(
        f"requests: {report.num_requests}, failed: {report.num_failed}, concurrency: {report.concurrency}, "
        f"tokens written: {report.output_tokens:,}, time: {report.seconds:.1f} s"
    )
    table = Table("Milliseconds", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in ("Mean", "p50", "p90", "p99", "Max"):
        table.add_column(name, justify="right")
    for name, latency in (
        ("Time to first token", report.time_to_first_token),
        ("Between chunks", report.inter_token_latency),
        ("For each later token", report.time_per_output_token),
        ("Whole request", report.request_latency),
    ):
        table.add_row(name, *([f"{1000 * value:,.1f}" for value in astuple(latency)] if latency else ["n/a"] * 5))
    console.print(table)
    console.print(f"Throughput: {report.output_tokens_per_s:,.1f} tokens/s, {report.requests_per_s:,.2f} requests/s")
    if report.acceptance_rate is not None:
        console.print(f"Draft tokens kept: {report.acceptance_rate:.1%}")
