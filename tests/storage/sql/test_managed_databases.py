"""Roles, limits, poolers, TLS options and the defaults of managed services, on real servers."""

import sys
from contextlib import closing

import optuna
import pytest
import servers
import sqlalchemy
from roles import new_role
from yard import Yard

from trialyard.hpo.doctor import check_database
from trialyard.hpo.study.locator import StudyLocator
from trialyard.storage import Storage
from trialyard.storage.errors import StorageError, Unavailable
from trialyard.storage.sql.advice import translate
from trialyard.storage.sql.url import parse_url

DIRECT = [kind for kind in servers.SERVER_KINDS if kind != "pgbouncer"]
MYSQL_LIKE = [kind for kind in DIRECT if kind != "postgres"]


def refusal(url):
    with pytest.raises(StorageError) as caught:
        optuna.create_study(storage=Storage(url))
    return str(caught.value)


@pytest.mark.parametrize("kind", DIRECT)
def test_a_missing_privilege_names_the_grant_that_mends_it(server, kind):
    url = server(kind).new_database()
    for stage in ("empty", "with tables"):
        role = new_role(url, "SELECT")
        grants = refusal(role).partition("run: ")[2].split(";")[:-1]
        assert grants, stage
        for grant in grants:
            servers.execute(url, grant)
        with closing(Storage(role)) as storage:
            optuna.create_study(storage=storage).optimize(lambda trial: 1.0, n_trials=1)


@pytest.mark.parametrize("kind", DIRECT)
def test_a_wrong_user_and_a_wrong_database_have_their_own_advice(server, kind):
    url = sqlalchemy.make_url(server(kind).url)
    assert "Check the user and the password" in refusal(url.set(username="nobody", password="x1y"))
    assert "Create that database" in refusal(url.set(database="nowhere"))
    assert "Remove that option" in refusal(url.set(query={"nonsense": "1"}))


@pytest.mark.parametrize(
    "query", ["ssl=true", "sslmode=require", "sslmode=yes", "ssl-mode=REQUIRED"]
)
def test_a_wrong_tls_option_of_postgresql_gets_the_right_ones(server, query):
    assert "?sslmode=require, or" in refusal(f"{server('postgres').url}?{query}")


@pytest.mark.parametrize("kind", MYSQL_LIKE)
@pytest.mark.parametrize(
    "query", ["ssl=true", "ssl-mode=REQUIRED", "sslmode=require", "ssl_ca=/no/such.pem"]
)
def test_a_wrong_tls_option_of_mysql_gets_the_right_ones(server, kind, query):
    assert "?ssl_ca=CA_FILE, with" in refusal(f"{server(kind).url}?{query}")


@pytest.mark.parametrize("kind", MYSQL_LIKE)
def test_either_scheme_reaches_either_server(server, kind):
    for scheme in ("mysql", "mariadb"):
        url = f"{scheme}://{server(kind).new_database().partition('://')[2]}"
        with closing(Storage(url)) as storage:
            assert storage.get_all_studies() == []


if "mysql" in servers.KINDS:

    def test_mysqls_default_login_works_and_so_does_the_advice_on_tls(server, tmp_path):
        mysql = server("mysql")
        url = f"{new_role(mysql.new_database(), 'ALL')}?ssl_disabled=true"
        with closing(Yard(tmp_path, url)) as yard:
            without = "import sys; sys.modules['cryptography'] = None\n"
            without += "from trialyard.hpo.cli import main; main()"
            assert (
                "pymysql[rsa]" in yard("-c", without, "list", program=[sys.executable], code=2).err
            )
            assert yard.json("list") == []
        secure = f"{mysql.url}?ssl_ca={mysql.dir}/data/ca.pem"
        assert "ssl_check_hostname=false" in refusal(secure)
        Storage(f"{secure}&ssl_check_hostname=false").close()


def test_behind_pgbouncer_nothing_of_ours_reaches_other_clients(server):
    url = server("pgbouncer").new_database()
    with closing(Storage(url)) as first, closing(Storage(url)) as second:
        for storage in (first, second, first):
            study = optuna.create_study(storage=storage, study_name="s", load_if_exists=True)
            study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=8)
        within = first._write(
            lambda session: session.cursor.execute("SHOW lock_timeout").fetchone()
        )
        assert (len(study.trials), within) == (24, ("5s",))
    seen = "current_setting('lock_timeout'), (SELECT count(*) FROM pg_prepared_statements)"
    assert {servers.execute(url, f"SELECT {seen}")[0] for _ in range(4)} == {("0", 0)}


@pytest.mark.parametrize("kind", MYSQL_LIKE)
def test_a_first_run_that_may_not_make_indexes_is_foreseen_and_leaves_none_out(server, kind):
    url = server(kind).new_database()
    role = new_role(url, "SELECT, INSERT, UPDATE, DELETE, CREATE, REFERENCES")
    *_, last = check_database(StudyLocator(root=None, storage=role), 1)
    assert last.status == "failure" and "INDEX command denied" in last.message
    assert "INDEX command denied" in refusal(role)
    Storage(url).close()
    assert "ix_studies_study_name" in str(servers.execute(url, "SHOW INDEX FROM studies"))


@pytest.mark.parametrize("kind", ["postgres", "pgbouncer"])
def test_floats_are_exact_where_the_server_rounds_them(server, kind):
    url = server(kind).new_database(**({"exact_floats": False} if kind == "pgbouncer" else {}))
    exact = 0.1 + 0.2
    with closing(Storage(url)) as storage:
        study = optuna.create_study(storage=storage)
        trial = study.ask()
        trial.report(trial.suggest_float("x", exact, exact), 0)
        study.tell(trial, exact)
        (stored,) = study.trials
    assert (stored.params["x"], stored.intermediate_values[0], stored.value) == (exact,) * 3
    if kind == "pgbouncer":
        assert {servers.execute(url, "SHOW extra_float_digits")[0] for _ in range(4)} == {("0",)}


def test_a_sql_ascii_database_works(server):
    postgres = server("postgres")
    postgres.execute("CREATE DATABASE plain ENCODING 'SQL_ASCII' TEMPLATE template0")
    with closing(Storage(f"{postgres.url.rpartition('/')[0]}/plain")) as storage:
        optuna.create_study(storage=storage, study_name="é").optimize(lambda t: 1.0, n_trials=1)
        assert optuna.get_all_study_names(storage) == ["é"]


@pytest.mark.parametrize("kind", MYSQL_LIKE)
def test_a_long_attribute_is_stored_whole_or_refused_and_one_that_was_cut_opens(server, kind):
    url, long = server(kind).new_database(), [index / 7 for index in range(5000)]
    stock = optuna.create_study(storage=url, study_name="s").ask()
    stock.set_user_attr("cut", long)  # Stock Optuna does not turn strict mode on.
    stock.set_user_attr("whole", 1)

    def study_as(url):
        return optuna.load_study(study_name="s", storage=Storage(url))

    limited = study_as(new_role(url, "SELECT, INSERT, UPDATE, DELETE, CREATE, INDEX"))
    with pytest.raises(StorageError, match="too long"):
        limited.ask().set_user_attr("long", long)
    study = study_as(url)
    trial = study.ask()
    trial.set_user_attr("long", long)
    limit = servers.execute(url, "SELECT @@max_allowed_packet")[0][0]
    with pytest.raises(StorageError, match="max_allowed_packet") as caught:
        trial.set_user_attr("huge", '"' * (limit // 4))  # JSON doubles it, and so does SQL.
    assert not isinstance(caught.value, Unavailable)
    first, _, last = (each.user_attrs for each in study.trials)
    assert (first["cut"][:6], first["whole"], last) == ("[0.0, ", 1, {"long": long})


@pytest.mark.parametrize(
    "error",
    [
        (1047, "WSREP has not yet prepared node for application use"),
        (1792, "Cannot execute statement in a READ ONLY transaction"),
        (1836, "Running in read-only mode"),
    ],
)
def test_a_mysql_server_that_is_failing_over_is_waited_for(error):
    assert isinstance(translate(parse_url("mysql://127.0.0.1/x"), Exception(*error)), Unavailable)
