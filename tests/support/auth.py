from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class OneDagManager(SimpleAuthManager):
    """Keeps the user `outsider` from the Dag `page`, as an auth manager with rights by Dag would."""

    def is_authorized_dag(self, *, user, details=None, **request):
        barred = user.get_name() == "outsider" and getattr(details, "id", None) == "page"
        return not barred and super().is_authorized_dag(user=user, details=details, **request)
