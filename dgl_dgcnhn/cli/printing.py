"""Results as text."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dgl_dgcnhn.store.parts import Manifest
    from dgl_dgcnhn.store.runs import Metrics


def print_summary(summary: dict[str, Any]) -> None:
    degrees = summary.pop("degrees")
    for name, value in (summary | {f"{kind[:-1]} degrees": row for kind, row in degrees.items()}).items():
        text = ", ".join(f"{key} {n:,}" for key, n in value.items()) if isinstance(value, dict) else f"{value:,}"
        print(f"{name.replace('_', ' '):<20}{text or 'none'}")


def print_parts(manifest: "Manifest") -> None:
    columns = ("users", "items", "edges", "halo_users", "halo_items")
    print("part" + "".join(f"{name.replace('_', ' '):>13}" for name in columns))
    for number, part in enumerate(map(dict, manifest.parts)):
        print(f"{number:>4}" + "".join(f"{part[name]:>13,}" for name in columns))
    cut, edges = sum(part["cut"] for part in manifest.parts), manifest.summary["splits"]["train"]
    print(f"cut: {cut:,} of {edges:,} training interactions ({cut / edges:.1%}), by {manifest.method}")


def print_metrics(metrics: "Metrics") -> None:
    print(f"kept epoch {metrics['kept_epoch']} of {metrics['epochs']}, {metrics['training_seconds']:.1f} s of training")
    if metrics["test"]:
        print(f"{'test':<14}{'model':>9}{'popular':>9}")
        for name in sorted(metrics["test"], key=lambda name: int(name.partition("@")[2])):
            print(f"{name:<14}{metrics['test'][name]:>9.4f}{metrics['popular'][name]:>9.4f}")
