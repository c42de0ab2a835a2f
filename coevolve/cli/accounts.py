"""Users, sign-in links and tokens."""

import sys

lazy from django.conf import settings

from coevolve.cli.base import Arguments, Commands, add_command, open_home, port, show
from coevolve.server.access import OWNER, PEOPLES_ROLES, ROLES
lazy from coevolve.server import home
lazy from coevolve.server.actions import accounts
lazy from coevolve.server.actions.accounts import create_login_link
lazy from coevolve.server.queries.accounts import issued_tokens, members, user_named


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "login", login)
    parser.add_argument("--port", type=port, help="by default, that of this home's server")
    parser.add_argument("--user", default=OWNER.name, help="someone other than the owner; added if new")
    parser.add_argument("--role", choices=ROLES, help="set the user's role; a new user is a viewer")

    users = commands.add_parser("user", help="Invite, list and remove users, and change roles.")
    actions = users.add_subparsers(required=True, metavar="ACTION")
    parser = add_command(actions, "invite", invite)
    parser.add_argument("name")
    parser.add_argument("--role", choices=PEOPLES_ROLES, default="viewer")
    add_command(actions, "list", list_users, json=True)
    parser = add_command(actions, "role", change_role)
    parser.add_argument("name")
    parser.add_argument("role", choices=PEOPLES_ROLES)
    for name, handler in (("link", send_link), ("sign-out", end_sessions), ("remove", remove_user)):
        add_command(actions, name, handler).add_argument("name")

    tokens = commands.add_parser("token", help="Create, list and revoke API tokens.")
    actions = tokens.add_subparsers(required=True, metavar="ACTION")
    parser = add_command(actions, "create", create_token)
    parser.add_argument("name", help="recorded as the actor of whatever the token does")
    parser.add_argument("--role", choices=ROLES, required=True)
    parser.add_argument("--days", type=int, help="let it expire after this many")
    add_command(actions, "list", list_tokens, json=True)
    parser = add_command(actions, "revoke", revoke_token)
    parser.add_argument("name")
    parser.add_argument("--id", type=int, help="only this one, as `token list` numbers it")


def _public(url: str) -> str:
    return settings.PUBLIC_URL or url


def _local(number: int | None = None) -> str:
    server = home.last_address()
    return f"http://127.0.0.1:{number or (server.port if server else 8000)}"


def login_link(url: str, user: str = OWNER.name, role: str | None = None) -> str:
    return f"{_public(url)}/login/{create_login_link(OWNER, user, role)}"


def sign_in_line(url: str) -> str:
    """A deployed server's output goes to a log that others read, so it holds no link."""
    if _public(url) != url and not sys.stdout.isatty():
        return "`coevolve login` prints a sign-in link."
    return f"Sign in: {login_link(url)}"


def login(arguments: Arguments) -> None:
    """Print a one-time sign-in link."""
    open_home()
    print(login_link(_local(arguments.port), arguments.user, arguments.role))


def invite(arguments: Arguments) -> None:
    """Add a user, and print a link to send them. It works once, within 7 days."""
    open_home()
    print(f"{_public(_local())}/join/{accounts.invite(OWNER, arguments.name, arguments.role)}")


def send_link(arguments: Arguments) -> None:
    """Print a new link to send to a user. It works once, within 7 days."""
    open_home()
    secret = accounts.create_login_link(OWNER, user_named(arguments.name).name, lifetime=accounts.INVITATION_LIFETIME)
    print(f"{_public(_local())}/join/{secret}")


def list_users(arguments: Arguments) -> None:
    """List users and their roles."""
    open_home()
    found = members()
    lines = [
        f"{each.name}: {each.role}, "
        + (f"last signed in {each.last_sign_in:%Y-%m-%d}" if each.last_sign_in else "has not signed in")
        for each in found
    ]
    show(arguments, {"results": found}, "\n".join(lines) or "No users yet. `coevolve user invite NAME` adds one.")


def change_role(arguments: Arguments) -> None:
    """Change a user's role, and revoke those of their tokens that exceed it."""
    open_home()
    revoked = accounts.change_role(OWNER, arguments.name, arguments.role)
    print(f"{arguments.name} is now {arguments.role}; revoked {revoked} token(s).")


def end_sessions(arguments: Arguments) -> None:
    """Sign a user out of every browser, and void their unused links."""
    open_home()
    accounts.end_sessions(OWNER, arguments.name)
    print(f"{arguments.name} is signed out everywhere.")


def remove_user(arguments: Arguments) -> None:
    """Remove a user with their sessions, links and tokens. Their decisions stay."""
    open_home()
    print(accounts.remove_user(OWNER, arguments.name))


def create_token(arguments: Arguments) -> None:
    """Print a new token, to be sent as `Authorization: Bearer TOKEN`."""
    open_home()
    print(accounts.create_token(OWNER, arguments.name, arguments.role, arguments.days))


def list_tokens(arguments: Arguments) -> None:
    """List tokens. Their secrets are not stored."""
    open_home()
    found = issued_tokens()
    lines = [
        f"{each.id} {each.name}: {each.role}, ends in {each.ending}, made by {each.created_by}"
        + (f", {'expired' if each.expired else 'expires'} {each.expires_at:%Y-%m-%d}" if each.expires_at else "")
        for each in found
    ]
    show(arguments, {"results": found}, "\n".join(lines) or "No tokens yet. `coevolve token create` makes one.")


def revoke_token(arguments: Arguments) -> None:
    """Revoke every token of this name."""
    open_home()
    print(f"Revoked {accounts.revoke_tokens(OWNER, arguments.name, arguments.id)} token(s).")
