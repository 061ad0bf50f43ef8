"""The routes. Each passes its request on to the `Recommender`."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from starlette.exceptions import HTTPException

from dgl_dgcnhn.data.values import canonical_ids
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.recommender.http.guard import Guard, Lanes, refusal
from dgl_dgcnhn.recommender.http.live import Live
from dgl_dgcnhn.recommender.http.requests import (
    AudienceQuery,
    RecommendBody,
    RecommendQuery,
    RequestSize,
    ScoreBody,
    SimilarQuery,
    TogetherQuery,
)
from dgl_dgcnhn.recommender.http.workers import OF_SEVERAL_PROCESSES
from dgl_dgcnhn.recommender.lists.recommender import Recommender
from dgl_dgcnhn.recommender.lists.request import rules_among
from dgl_dgcnhn.recommender.model.lookup import as_text

_LONG_INTEGER = re.compile(r'":-?\d{16}')
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _rows(table: pa.Table, of: str = "user") -> list[dict[str, Any]]:
    """`of` is the column that says whose list it is."""
    columns = {name: table[name].to_pylist() for name in table.column_names if name not in (of, "rank")}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _lists(table: pa.Table, users: list[Any], offset: int) -> Iterator[dict[str, Any]]:
    """Yields one for each user, in turn. A table has no row for a user who has no eligible item."""
    starts = np.flatnonzero(table["rank"].to_numpy() == offset + 1)
    listed = as_text(table["user"].take(starts).to_pylist())
    rows = [slice(start, end) for start, end in pairwise([*starts.tolist(), len(table)])]
    found = dict(zip(listed.to_pylist(), rows, strict=True))
    respelled = dict(zip(canonical_ids(listed).to_pylist(), rows, strict=True))
    for user, canonical in zip(users, canonical_ids(as_text(users)).to_pylist(), strict=True):
        yield {"user": user, "items": _rows(table[found.get(str(user)) or respelled.get(canonical, slice(0))])}


def _exact_in_javascript(value: Any) -> Any:
    """Returns the answer with text in place of each integer that a double would round."""
    if isinstance(value, dict):
        return {key: _exact_in_javascript(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_exact_in_javascript, value))
    return str(value) if isinstance(value, int) and abs(value) >= 2**53 else value


def _encoded(content: Any) -> bytes:
    text = _ENCODER.encode(content)
    if _LONG_INTEGER.search(text):  # which is quicker than walking every answer
        text = _ENCODER.encode(_exact_in_javascript(content))
    return text.encode()


def _answer(content: dict[str, Any]) -> Response:
    return Response(_encoded(content), media_type="application/json")


def _long_answer(key: str, entries: Iterable[Any], version: str) -> Response:
    """It is encoded entry by entry, since no other thread runs during one call of the encoder."""
    body = b'{"%b":[%b],"model":%b}' % (key.encode(), b",".join(map(_encoded, entries)), _encoded(version))
    return Response(body, media_type="application/json")


def _explain_refusals(app: FastAPI) -> None:
    @app.exception_handler(UserError)
    async def bad_input(_: Request, error: UserError) -> Response:
        return refusal(400, str(error))

    @app.exception_handler(HTTPException)
    async def bad_request(_: Request, error: HTTPException) -> Response:
        return refusal(error.status_code, error.detail, dict(error.headers or {}))

    @app.exception_handler(RequestValidationError)
    async def bad_form(_: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        place = ".".join(str(part)[:40] for part in fault["loc"][:2])
        return refusal(422, f"{place}: {fault['msg'].removeprefix('Value error, ')}. See /openapi.json.")


def _add_lists(app: FastAPI, live: Live, lanes: Lanes) -> None:
    async def answer(size: RequestSize, work: Callable[[Recommender], Response]) -> Response:
        is_light = size.is_light(live.heavy_users, len(live.model.items))
        return await lanes.answer(lambda: work(live.model), is_light)

    @app.get("/recommend", summary="One user's list", openapi_extra={"parameters": RecommendQuery.parameters()})
    async def recommend(request: Request) -> Response:
        asked = RecommendQuery.of(request.query_params.multi_items())

        def work(model: Recommender) -> Response:
            options = asked.options("user", "history")
            if asked.user or asked.history:
                user = asked.user or ""  # which no user has as its id
                table = model.recommend(user, fresh={user: asked.history} if asked.history else None, **options)
            else:
                table = model.trending(**rules_among(options))
            return _answer({"user": asked.user, "items": _rows(table), "model": model.version})

        return await answer(asked.size(), work)

    @app.post("/recommend", summary="Several users' lists")
    async def recommend_to_many(asked: RecommendBody) -> Response:
        def work(model: Recommender) -> Response:
            table = model.recommend(**vars(asked))
            return _long_answer("lists", _lists(table, asked.users, asked.offset), model.version)

        return await answer(asked.size(), work)

    @app.get("/similar", summary="The items most like one", openapi_extra={"parameters": SimilarQuery.parameters()})
    async def similar(request: Request) -> Response:
        asked = SimilarQuery.of(request.query_params.multi_items())

        def work(model: Recommender) -> Response:
            table = model.similar(asked.item, **asked.options("item"))
            return _answer({"item": asked.item, "items": _rows(table, "query"), "model": model.version})

        return await answer(asked.size(), work)

    @app.get(
        "/together", summary="What is bought with a basket", openapi_extra={"parameters": TogetherQuery.parameters()}
    )
    async def together(request: Request) -> Response:
        asked = TogetherQuery.of(request.query_params.multi_items())

        def work(model: Recommender) -> Response:
            return _answer(
                {"items": _rows(model.together(asked.item, **asked.options("item"))), "model": model.version}
            )

        return await answer(asked.size(), work)

    @app.get(
        "/audience", summary="The users to tell of an item", openapi_extra={"parameters": AudienceQuery.parameters()}
    )
    async def audience(request: Request) -> Response:
        asked = AudienceQuery.of(request.query_params.multi_items())

        def work() -> Response:
            model = live.model
            table = model.audience(asked.item, **asked.options("item"))
            return _answer({"item": asked.item, "users": _rows(table, "query"), "model": model.version})

        return await lanes.answer(work, False)  # it scores every user

    @app.post("/score", summary="The scores of given pairs")
    async def score(asked: ScoreBody) -> Response:
        def work(model: Recommender) -> Response:
            table = model.score(
                asked.users,
                asked.items,
                fresh=asked.histories,
                attributes=asked.attributes,
                explain=asked.explain,
                allow_unknown=True,
            )
            return _long_answer("scores", table.to_pylist(), model.version)

        return await answer(asked.size(), work)


def _add_state(app: FastAPI, live: Live, lanes: Lanes, registry: CollectorRegistry) -> None:
    ProcessCollector(registry=registry)
    serving = Gauge("dgcnhn_model_info", "The model that is served", ["version"], registry=registry)
    Gauge("dgcnhn_reloads", "Models taken up since the start", registry=registry).set_function(lambda: live.reloads)
    failed = Gauge("dgcnhn_failed_reloads", "Newer models that failed to load", registry=registry)
    failed.set_function(lambda: live.failed_reloads)
    age = Gauge("dgcnhn_model_age_seconds", "Since the served model's training ended", registry=registry)
    age.set_function(lambda: live.model.age_seconds)
    heavy = Gauge("dgcnhn_heavy_requests", "Heavy requests that are worked on or wait", registry=registry)
    heavy.set_function(lambda: lanes.heavy_requests)

    @app.get("/health", summary="The model's version and age, and what failed to load")
    async def health() -> dict[str, Any]:
        model = live.model
        sizes = {"users": len(model.users), "items": len(model.items)}
        failed = sorted(live.faults)  # without their messages, since this route needs no token
        state = {"age_seconds": round(model.age_seconds), "stale": bool(failed), "not_loaded": failed}
        return {"status": "stale" if failed else "ok", "model": model.version, **sizes, **state}

    @app.get("/metrics", summary="For Prometheus")
    async def metrics() -> Response:
        serving.clear()
        serving.labels(live.model.version).set(1)
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _OfAllWorkers:
    """The requests' counts and times, summed. The gauges are those of the worker that answers."""

    def collect(self) -> Iterator[Any]:
        return (each for each in MultiProcessCollector(None).collect() if each.type != "gauge")


def make_app(live: Live, token: str | None) -> FastAPI:
    # The guard checks the token. This only tells clients of it, in /openapi.json.
    asks_for_it = [Depends(HTTPBearer(auto_error=False))] if token else []
    # FastAPI's own pages would have a browser run scripts from the web, where the token is typed.
    app = FastAPI(
        title="dgl-dgcnhn", version=version("dgl-dgcnhn"), docs_url=None, redoc_url=None, dependencies=asks_for_it
    )
    registry = CollectorRegistry()
    if has_workers := OF_SEVERAL_PROCESSES in os.environ:
        registry.register(_OfAllWorkers())
    app.add_middleware(Guard, token=token, registry=CollectorRegistry() if has_workers else registry)
    _explain_refusals(app)
    lanes = Lanes()
    _add_lists(app, live, lanes)
    _add_state(app, live, lanes, registry)
    return app
