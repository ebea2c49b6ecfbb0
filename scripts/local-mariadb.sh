#!/usr/bin/env bash
# A throw-away MariaDB for development and tests (Debian package mariadb-server).
#
#   local-mariadb.sh start|stop DIR PORT
#
# start prints the SQLAlchemy URL, and nothing else, on stdout.
# The server listens on 127.0.0.1 only and asks for no password, so keep nothing private in it.
# As on Amazon RDS, strict mode is off.
# Data lives in DIR and survives stop; delete DIR to start afresh.
#
#   MARIADB_STOP_SIGNAL  TERM (default), or KILL to imitate a crash
set -euo pipefail
PATH=$PATH:/usr/sbin

die() { echo "local-mariadb: $*" >&2; exit 1; }

[[ $# -eq 3 && $1 =~ ^(start|stop)$ ]] || die "usage: $0 start|stop DIR PORT"
[[ $3 =~ ^[1-9][0-9]{3,4}$ ]] && (($3 >= 1024 && $3 <= 65535)) || die "PORT must be 1024-65535"
command -v mariadbd >/dev/null || die "mariadbd not found: install mariadb-server"
action=$1 dir=$(realpath -m -- "$2") port=$3
# A server that starts deletes the temporary tables in its tmpdir, also those of other servers.
options=(--no-defaults --datadir="$dir/data" --tmpdir="$dir/tmp" --user="$(id -un)"
    --innodb-log-file-size=8M)

# A pid file counts only while that process still has DIR on its command line.
running() {
    local pid
    pid=$(cat "$dir/pid" 2>/dev/null) && grep -qaF -- "$dir/" "/proc/$pid/cmdline" 2>/dev/null
}
gone() { ! running; }
ask() { mariadb --no-defaults -h 127.0.0.1 -P "$port" -u root -e "$1" &>/dev/null; }

wait_for() {
    local deadline=$((SECONDS + 90))
    until "$@"; do ((SECONDS < deadline)) || return 1; sleep 0.1; done
}

start() {
    mkdir -p "$dir/tmp"
    [[ -d $dir/data/mysql ]] || mariadb-install-db "${options[@]}" --skip-test-db \
        --auth-root-authentication-method=normal >"$dir/install.log" 2>&1 ||
        { tail -n 5 "$dir/install.log" >&2; die "the data directory could not be made"; }
    running || setsid -f mariadbd "${options[@]}" --bind-address=127.0.0.1 --port="$port" \
        --socket="$dir/socket" --pid-file="$dir/pid" --skip-name-resolve --max-connections=200 \
        --character-set-server=utf8mb4 --sql-mode=NO_ENGINE_SUBSTITUTION \
        </dev/null >>"$dir/server.log" 2>&1
    wait_for ask "CREATE DATABASE IF NOT EXISTS trialyard" ||
        { tail -n 5 "$dir/server.log" >&2; die "the server did not start"; }
    echo "mysql+pymysql://root@127.0.0.1:$port/trialyard"
}

stop() {
    if running; then
        kill -s "${MARIADB_STOP_SIGNAL:-TERM}" "$(cat "$dir/pid")"
        wait_for gone || die "the server did not stop"
    fi
}

"$action"
