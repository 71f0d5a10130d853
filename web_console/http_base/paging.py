"""Paging for every list of the API: `limit` and `offset` in the query, `X-Total-Count` and `Link` back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request, Response

_Item = TypeVar("_Item")

_DEFAULT_LIMIT = 1000
# Keeps an answer within some tens of megabytes.
_MAX_LIMIT = 10_000
# Larger than any list, and small enough for SQLite's integers.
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
        """Set the headers that give the length of the whole list and the link to the next page."""
        self.response.headers["X-Total-Count"] = str(total)
        if (following := self.offset + self.limit) < total:
            # The link is relative, so that it also works behind a proxy.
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
