"""Fetches the public benchmark data sets."""

import logging
import zipfile
from dataclasses import dataclass
from pathlib import Path

from dgl_dgcnhn.errors import UserError, first_line

log = logging.getLogger(__name__)

_LIGHTGCN = "https://raw.githubusercontent.com/gusye1234/LightGCN-PyTorch/947ca2b3b1d2d3545b114145710cb06c4e57b3d2/data"
_GROUPLENS = "https://files.grouplens.org/datasets/movielens"
_NGCF = "Split by the NGCF authors (Wang et al., 2019)."


@dataclass(frozen=True)
class Download:
    url: str
    checksums: dict[str, str | None]  # by path below `url`
    terms: str
    member: str | None = None  # the interactions, inside a zip archive


def _benchmark(name: str, train_md5: str, test_md5: str, terms: str) -> Download:
    checksums: dict[str, str | None] = {f"{name}/train.txt": f"md5:{train_md5}", f"{name}/test.txt": f"md5:{test_md5}"}
    return Download(_LIGHTGCN, checksums, f"{terms} {_NGCF}")


def _movielens(name: str, member: str) -> Download:
    terms = (
        "GroupLens Research, University of Minnesota. For research, with credit to Harper and Konstan (2015); "
        "commercial use needs their permission. The README in the archive has the full terms."
    )
    return Download(_GROUPLENS, {f"{name}.zip": None}, terms, f"{name}/{member}")


SOURCES = {
    "gowalla": _benchmark(
        "gowalla",
        "5eec1eb2edb8dd648377d348b8e136cf",
        "c04e2c4bcd2389f53ed8281816166149",
        "SNAP's Gowalla check-ins; credit Cho, Myers and Leskovec (2011).",
    ),
    "yelp2018": _benchmark(
        "yelp2018",
        "1b8b5d22a227e01d6de002c53d32b4c4",
        "0d57d7399862c32152b045ec5d2698e7",
        "Yelp Dataset Challenge 2018; academic use only, under Yelp's data set terms.",
    ),
    "amazon-book": _benchmark(
        "amazon-book",
        "c916ecac04ca72300a016228258b41ed",
        "30f8ccfea18d25007ba9fb9aba4e174d",
        "Amazon book reviews, published for research; credit He and McAuley (2016).",
    ),
    "ml-100k": _movielens("ml-100k", "u.data"),
    "ml-1m": _movielens("ml-1m", "ratings.dat"),
    "ml-25m": _movielens("ml-25m", "ratings.csv"),
}


def download(name: str, out: str | Path | None = None, mirror: str | None = None) -> Path:
    """The path to pass as DATA. Files that are already in `out`, by default the user's cache, are not fetched again."""
    import pooch

    if name not in SOURCES:
        raise UserError(f"There is no data set {name!r}. Choose one of {', '.join(SOURCES)}.")
    source = SOURCES[name]
    folder = Path(out or pooch.os_cache("dgl-dgcnhn"))
    log.info("Terms: %s", source.terms)
    pooch.get_logger().setLevel(logging.WARNING)
    for file, checksum in source.checksums.items():
        url = f"{(mirror or source.url).rstrip('/')}/{file}"
        target = folder / file
        if checksum and target.exists() and f"md5:{pooch.file_hash(target, 'md5')}" != checksum:
            raise UserError(f"{target} exists but is not the published file. Remove it, or choose another --out.")
        unzip = pooch.Unzip([source.member], extract_dir=".") if source.member else None
        try:
            pooch.retrieve(url, checksum, target.name, target.parent, processor=unzip, progressbar=True)
        except zipfile.BadZipFile:
            raise UserError(f"{target} is not a whole zip archive. Remove it and try again.") from None
        except (OSError, ValueError) as error:
            raise UserError(f"Can't download {url}: {first_line(error)}. Try again, or use --mirror.") from None
    return folder / (source.member or name)
