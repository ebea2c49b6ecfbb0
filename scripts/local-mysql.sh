#!/usr/bin/env bash
# A throw-away MySQL 8 for development and tests.
#
#   local-mysql.sh start|stop DIR PORT
#
# start prints the SQLAlchemy URL, and nothing else, on stdout. Its user logs in MySQL's default
# way (caching_sha2_password). The server listens on 127.0.0.1 only, and its root has no password.
# As on Amazon RDS, strict mode is off.
#
#   MYSQL_BIN          directory holding mysqld and mysql; `make test-servers` installs them
#   MYSQL_STOP_SIGNAL  TERM (default), or KILL to imitate a crash
set -euo pipefail

die() { echo "local-mysql: $*" >&2; exit 1; }

[[ $# -eq 3 && $1 =~ ^(start|stop)$ ]] || die "usage: $0 start|stop DIR PORT"
[[ $3 =~ ^[1-9][0-9]{3,4}$ ]] && (($3 >= 1024 && $3 <= 65535)) || die "PORT must be 1024-65535"
[[ -x ${MYSQL_BIN:-}/mysqld ]] || die "set MYSQL_BIN to the directory that holds mysqld"
action=$1 dir=$(realpath -m -- "$2") port=$3
options=(--no-defaults --datadir="$dir/data" --tmpdir="$dir/tmp" --user="$(id -un)"
    --innodb-redo-log-capacity=8M --skip-log-bin)

# A pid file counts only while that process still has DIR on its command line.
running() {
    local pid
    pid=$(cat "$dir/pid" 2>/dev/null) && grep -qaF -- "$dir/" "/proc/$pid/cmdline" 2>/dev/null
}
gone() { ! running; }
ask() { "$MYSQL_BIN/mysql" --no-defaults -h 127.0.0.1 -P "$port" -u root -e "$1" &>/dev/null; }

wait_for() {
    local deadline=$((SECONDS + 90))
    until "$@"; do ((SECONDS < deadline)) || return 1; sleep 0.1; done
}

start() {
    mkdir -p "$dir/tmp"
    [[ -d $dir/data ]] || "$MYSQL_BIN/mysqld" "${options[@]}" --initialize-insecure \
        >"$dir/install.log" 2>&1 || { tail -n 5 "$dir/install.log" >&2; die "no data directory"; }
    running || setsid -f "$MYSQL_BIN/mysqld" "${options[@]}" --bind-address=127.0.0.1 \
        --port="$port" --socket="$dir/socket" --pid-file="$dir/pid" --mysqlx=OFF \
        --max-connections=200 --sql-mode=NO_ENGINE_SUBSTITUTION </dev/null >>"$dir/server.log" 2>&1
    wait_for ask "CREATE DATABASE IF NOT EXISTS trialyard;
        CREATE USER IF NOT EXISTS tester IDENTIFIED BY 'throw-away';
        GRANT ALL ON *.* TO tester WITH GRANT OPTION" ||
        { tail -n 5 "$dir/server.log" >&2; die "the server did not start"; }
    echo "mysql+pymysql://tester:throw-away@127.0.0.1:$port/trialyard"
}

stop() {
    if running; then
        kill -s "${MYSQL_STOP_SIGNAL:-TERM}" "$(cat "$dir/pid")"
        wait_for gone || die "the server did not stop"
    fi
}

"$action"
