"""The API server's own check of permissions. A plugin's routes have none unless they ask for it."""

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag

may_read_task_instance = requires_access_dag("GET", DagAccessEntity.TASK_INSTANCE)
