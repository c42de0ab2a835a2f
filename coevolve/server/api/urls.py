"""Importing a topic's module declares its endpoints."""

import importlib
import pkgutil

from django.http import HttpRequest, HttpResponse
from django.urls import re_path
from django.views.decorators.csrf import csrf_exempt

from coevolve.server import api
from coevolve.server.api.endpoints import PREFIX, json_response
from coevolve.server.api.views import url_patterns

for module in pkgutil.iter_modules(api.__path__):
    importlib.import_module(f"{api.__name__}.{module.name}")


@csrf_exempt
def unknown(request: HttpRequest) -> HttpResponse:
    return json_response({"error": "No such route. The API is described at /api/docs."}, 404)


urlpatterns = [*url_patterns(), re_path(f"^{PREFIX}", unknown)]
