"""The API server's own check of permissions. A plugin's routes have none unless they ask for it."""

import functools
from collections.abc import Callable
from typing import Annotated

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.models.dag import DagModel
from fastapi import Depends

may_read_task_instance = requires_access_dag("GET", DagAccessEntity.TASK_INSTANCE)


def _may_read(user: GetUserDep) -> Callable[[str], bool]:
    @functools.cache
    def may_read(dag_id: str) -> bool:
        details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id))
        return get_auth_manager().is_authorized_dag(
            method="GET", access_entity=DagAccessEntity.TASK_INSTANCE, details=details, user=user
        )

    return may_read


MayRead = Annotated[Callable[[str], bool], Depends(_may_read)]
"""The same check for a signed-in user, as a function of a Dag's id."""
