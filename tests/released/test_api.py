"""The released routes and response shapes. Additional routes, query parameters and keys are accepted."""

import re

import pytest
import yaml

from tests.released.api_scenario import PAGINATED_PATHS, record_responses
from tests.released.capture_api import RESPONSES_FILE, ROUTES_FILE
from tests.released.shapes import find_differences

ROUTES = yaml.safe_load(ROUTES_FILE.read_text("utf-8"))
RESPONSES = yaml.safe_load(RESPONSES_FILE.read_text("utf-8"))


def remove_parameter_names(route):
    """The names of path parameters are not part of a request."""
    return re.sub(r"\{\w+\}", "{}", route)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return record_responses(tmp_path_factory.mktemp("api"), ROUTES)


def test_every_route_has_a_pinned_success_response():
    assert [route for route in ROUTES if not any(kind.startswith("200 ") for kind in RESPONSES.get(route, ()))] == []


@pytest.mark.parametrize("route", ROUTES)
def test_openapi_keeps_operation_id_and_query_parameters(recording, route):
    operations = {remove_parameter_names(key): operation for key, operation in recording.operations.items()}
    operation = operations[remove_parameter_names(route)]
    operation_id, *query_parameters = ROUTES[route].split()
    assert operation["id"] == operation_id
    assert set(query_parameters) <= set(operation["query"])


@pytest.mark.parametrize("route", RESPONSES)
def test_responses_keep_status_media_type_and_shape(recording, route):
    bodies = recording.bodies[route]
    assert sorted(bodies) == sorted(RESPONSES[route])
    differences = [
        message for kind, shape in RESPONSES[route].items() for message in find_differences(shape, bodies[kind], kind)
    ]
    assert differences == []


@pytest.mark.parametrize("route", ROUTES)
def test_missing_token_gets_401_and_wrong_role_gets_403(recording, route):
    responses = recording.access_errors[route]
    assert [response.status_code for response in responses] == [401, 403]
    assert list(find_differences({"error": "string"}, [response.json() for response in responses])) == []


@pytest.mark.parametrize("path", PAGINATED_PATHS)
def test_next_is_a_relative_url_of_the_following_page(recording, path):
    both, first_page, second_page = recording.pages[path]
    key = "steps" if "/trajectories/" in path else "results"
    assert first_page["next"].startswith("/api/v1/")
    assert len(both[key]) == 2
    assert first_page[key] + second_page[key] == both[key]
