"""The plugin's routes."""

from __future__ import annotations

from fastapi import Depends, FastAPI, Request
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from airflow_provider_agents import address
from airflow_provider_agents.compat.web import may_read_task_instance
from airflow_provider_agents.plugin import files, overview, page
from airflow_provider_agents.plugin.rendering import render

app = FastAPI(openapi_url=None)
app.include_router(overview.router)
for router in (page.router, files.router):
    app.include_router(router, prefix=address.ROUTE, dependencies=[Depends(may_read_task_instance)])


@app.exception_handler(HTTPException)
def explain(_: Request, error: HTTPException) -> HTMLResponse:
    """Airflow answers 401 to a token that has expired, and 403 both to one that is not valid and for lack of rights."""
    is_signed_out = error.status_code == 401 or (error.status_code == 403 and "token" in str(error.detail).lower())
    text = "You may not read this Dag's task instances." if error.status_code == 403 else error.detail
    return render("message.html", error.status_code, text=text, is_signed_out=is_signed_out)
