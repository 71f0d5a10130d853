"""How every list of the API is paged: `limit` and `offset` in, `X-Total-Count` and `Link` out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request, Response

_Item = TypeVar("_Item")

_DEFAULT_LIMIT = 1000
# Keeps an answer within some tens of megabytes.
_MAX_LIMIT = 10_000
# Beyond any list, and within SQLite's integers.
_MAX_OFFSET = 10**9

Search = Annotated[str | None, Query(max_length=1000, description="Text to look for, in any case.")]


@dataclass
class Page:
    """The part of a list that was asked for. The paging is in headers, so the body is the list alone."""

    request: Request
    response: Response
    limit: int
    offset: int

    def count(self, total: int) -> None:
        """Publish the caller how long the whole list is, and where it goes on."""
        self.response.headers["X-Total-Count"] = str(total)
        if (following := self.offset + self.limit) < total:
            # Relative, so that it holds behind a proxy too.
            query = self.request.url.include_query_params(offset=following).query
            self.response.headers["Link"] = f'<?{query}>; rel="next"'

    def of(self, items: Sequence[_Item]) -> list[_Item]:
        """Return this page of a whole list."""
        self.count(len(items))
        return list(items[self.offset : self.offset + self.limit])


async def _page(
    request: Request,
    response: Response,
    limit: Annotated[int, Query(ge=1, le=_MAX_LIMIT, description="The most to return.")] = _DEFAULT_LIMIT,
    offset: Annotated[int, Query(ge=0, le=_MAX_OFFSET, description="How many to skip.")] = 0,
) -> Page:
    return Page(request, response, limit, offset)


Paging = Annotated[Page, Depends(_page)]
