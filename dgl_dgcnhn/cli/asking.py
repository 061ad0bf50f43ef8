"""The commands that ask a finished run for lists, scores or its vectors."""

import logging
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dgl_dgcnhn import api
from dgl_dgcnhn.cli.lists import read_id_list, write_lists
from dgl_dgcnhn.cli.options import (
    AudienceOptions,
    CountOption,
    Device,
    Force,
    LocalRun,
    NewItemsOption,
    OptionalPlace,
    Output,
    Place,
    Port,
    RequestOptions,
    RuleOptions,
    RunArgument,
    Several,
    Switch,
)
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.lists.request import rules_among
from dgl_dgcnhn.storage.locations import Location, local_path
from dgl_dgcnhn.trainer.settings import RuntimeConfig

if TYPE_CHECKING:
    from dgl_dgcnhn.recommender.lists.recommender import Recommender

log = logging.getLogger(__name__)


def _load(run: Location, device: str, new_items: Location | None) -> "Recommender":
    recommender = api.load(run, device)
    return recommender.with_items(new_items) if new_items else recommender


def _check_who(user: list[str] | None, others: int, history: list[str] | None, request: Any) -> None:
    """`others` counts which of --users and --all-users are given."""
    if bool(user) + others > 1:
        raise UserError("--user, --users and --all-users each name all of the users. Give one of them.")
    if not (user or others or history or request.attributes) and (request.fresh or request.exclude or request.explain):
        raise UserError("Those options need one of --user, --users, --all-users and --history. Add it.")
    if history and (others or request.fresh or len(user or ()) > 1):
        raise UserError("--history is that of a new user, or of one --user. For several users, give --fresh alone.")
    if history and request.exclude and not user:
        raise UserError("--exclude needs to know the user. Name it with --user, or use --exclude-items.")


def recommend(
    run: RunArgument,
    /,
    *,
    user: Several | None = None,
    users: OptionalPlace = None,
    all_users: bool = False,
    history: Several | None = None,
    request: RequestOptions = RequestOptions(),
    source: Switch = True,
    new_items: NewItemsOption = None,
    device: Device = "auto",
    output: Output = Output(),
) -> None:
    """List the best items for known users, unknown ones or a session, or with none of them what is trending.

    Args:
        users: a file with one id a line
        history: the items of a new user, or the fresh ones of one --user, oldest first
        source: whether to write the column that marks popular lists and new items
    """
    _check_who(user, bool(users) + all_users, history, request)
    options = request.read()
    if history and user:
        options["fresh"] = {user[0]: history}

    def write(recommender: "Recommender", ids: Any, out: Location | None) -> None:
        tables: Any
        if history and not user:
            tables = [recommender.fold_in(history, **options)]
        elif ids is None and not (all_users or request.attributes):
            tables = [recommender.trending(**rules_among(options))]
        else:
            tables = recommender.recommend_batches(recommender.users if ids is None and all_users else ids, **options)
            if not request.attributes and (cold := recommender.cold_users(ids).to_pylist()):
                unless = " unless they have fresh events" if "fresh" in options else ""
                log.warning(f"Users unknown to training get popular items{unless}: {len(cold)}, such as {cold[0]!r}.")
        write_lists(
            tables if source else map(partial(pa.Table.drop_columns, columns="source"), tables), out, output.spreadsheet
        )

    out = output.out
    load = partial(_load, run, device, new_items)
    if all_users and (int(os.environ.get("WORLD_SIZE", 1)) > 1 or (out and not out.suffix)):
        if out is None or out.suffix.lower() == ".csv":
            raise UserError("Each rank writes a Parquet file. Name their folder, as in --out lists")
        from dgl_dgcnhn.recommender.jobs.all_users import list_in_parts

        list_in_parts(load, write, out, RuntimeConfig(device=device), output.force)
    else:
        output.check()
        ids = read_id_list(users) if users else user
        write(load(), ids, out)


def similar(
    run: RunArgument,
    /,
    *,
    item: Several,
    rules: RuleOptions = RuleOptions(),
    new_items: NewItemsOption = None,
    device: Device = "auto",
    output: Output = Output(),
) -> None:
    """List the items that are most like each of some items."""
    output.check()
    write_lists([_load(run, device, new_items).similar(item, **rules.read())], output.out, output.spreadsheet)


def together(
    run: RunArgument,
    /,
    *,
    item: Several,
    rules: RuleOptions = RuleOptions(),
    new_items: NewItemsOption = None,
    device: Device = "auto",
    output: Output = Output(),
) -> None:
    """List what is bought together with an item, or with a whole basket."""
    output.check()
    write_lists([_load(run, device, new_items).together(item, **rules.read())], output.out, output.spreadsheet)


def audience(
    run: RunArgument,
    /,
    *,
    item: Several,
    options: AudienceOptions = AudienceOptions(),
    new_items: NewItemsOption = None,
    device: Device = "auto",
    output: Output = Output(),
) -> None:
    """List the users to tell about each of some items."""
    output.check()
    write_lists([_load(run, device, new_items).audience(item, **options.read())], output.out, output.spreadsheet)


def score(
    run: RunArgument,
    /,
    *,
    pairs: str,
    fresh: str | None = None,
    attributes: OptionalPlace = None,
    explain: bool = False,
    allow_unknown: bool = False,
    new_items: NewItemsOption = None,
    device: Device = "auto",
    output: Output = Output(),
) -> None:
    """Score given pairs of a user and an item, to re-rank candidates.

    Args:
        pairs: a table with a user and an item in each row
        fresh: the users' events since training
        attributes: rows like those of data.user_features, for new users or changed ones
        explain: add each score's shares, and the items behind it
        allow_unknown: go on although most users, or most ids of the fresh log, are unknown
    """
    output.check()
    table = _load(run, device, new_items).score(
        pairs, fresh=fresh, attributes=attributes, explain=explain, allow_unknown=allow_unknown
    )
    write_lists([table], output.out, output.spreadsheet)


def serve(
    run: LocalRun,
    /,
    *,
    port: Port = 8000,
    host: str = "127.0.0.1",
    no_auth: bool = False,
    threads: CountOption = 1,
    workers: CountOption = 1,
    new_items: NewItemsOption = None,
    catalogue: Path | None = None,
    fresh: Path | None = None,
    device: Device = "auto",
) -> None:
    """Answer over HTTP, always from the newest sound model in the folder.

    Args:
        port: 0 takes a free one
        host: any but loopback needs a token in DGCNHN_TOKEN
        no_auth: allow any --host without a token
        threads: for one request
        workers: processes on the CPU, which share one copy of the model
        catalogue: today's table of the items on offer, which is taken up when it changes
        fresh: a growing log of events, likewise
    """
    from dgl_dgcnhn.recommender.http.server import serve
    from dgl_dgcnhn.recommender.http.side_files import Beside

    serve(
        run,
        host,
        port,
        no_auth,
        device,
        threads,
        workers,
        Beside(None if new_items is None else local_path(new_items), catalogue, fresh),
    )


def export(run: RunArgument, /, *, out: Place, new_items: NewItemsOption = None, force: Force = False) -> None:
    """Write a folder of Parquet files: the vectors, and all else that repeats the ranking."""
    _load(run, "cpu", new_items).export(out, force=force)
