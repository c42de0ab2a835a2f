"""Django settings. What differs between installations comes from the environment; see docs/operations.md."""

import hashlib
import multiprocessing

from django.utils.csp import CSP

from coevolve.schema.assets import ASSETS
from coevolve.server.database.choice import database_settings
from coevolve.server.deployment import *  # noqa: F403
from coevolve.server.home import home, random_text

SECRET_KEY = random_text("secret_key")
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_htmx",
    "django_q",
    "coevolve.server",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.csp.ContentSecurityPolicyMiddleware",
    "coevolve.server.web.security.replace_nul_in_html",
    "servestatic.middleware.ServeStaticMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
]
SECURE_CSP = {
    "default-src": [CSP.NONE],
    "script-src": [CSP.SELF],
    # Plotly lays charts out with inline styles. With no other origin allowed, a style cannot send anything away.
    "style-src": [CSP.SELF, CSP.UNSAFE_INLINE],
    "img-src": [CSP.SELF, "data:", "blob:"],
    "connect-src": [CSP.SELF],
    "form-action": [CSP.SELF],
    "base-uri": [CSP.NONE],
    "frame-ancestors": [CSP.NONE],
}
ROOT_URLCONF = "coevolve.server.urls"
APPEND_SLASH = False
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS / "templates"],
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.messages.context_processors.messages",
                "coevolve.server.web.access.viewer",
            ],
            "builtins": [f"coevolve.server.rendering.{name}" for name in ("filters", "charts", "regions")],
        },
    }
]
# Cookies ignore ports, so two homes on one host would otherwise sign each other out.
_HOME_ID = hashlib.sha256(bytes(home())).hexdigest()[:8]
SESSION_COOKIE_NAME = f"coevolve_session_{_HOME_ID}"
CSRF_COOKIE_NAME = f"coevolve_csrf_{_HOME_ID}"
CSRF_COOKIE_HTTPONLY = True
CSRF_FAILURE_VIEW = "coevolve.server.web.security.stale_form"
MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"
STATIC_URL = "/static/"
STATICFILES_DIRS = [ASSETS / "static"]
SERVESTATIC_USE_FINDERS = True

DATABASES = {"default": database_settings()}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
AUTH_USER_MODEL = "server.User"
TIME_ZONE = "UTC"
USE_I18N = False

REST_FRAMEWORK = {"UNAUTHENTICATED_USER": None}
# django-q2 forks its workers, but creates its queues with the default start method, one of them on import. Under
# "forkserver" that starts a resource tracker in every process, and a killed cluster leaks its named semaphores.
multiprocessing.set_start_method("fork", force=True)
Q_CLUSTER = {
    "name": "coevolve",
    "orm": "default",
    "workers": 2,
    "timeout": 30,
    "retry": 60,
    "poll": 0.04,
    "queue_limit": 2,
    "ack_failures": True,
    "save_limit": -1,
    "scheduler": False,
    "log_level": "WARNING",
}
