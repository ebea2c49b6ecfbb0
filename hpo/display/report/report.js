// The tables of trials. They sort all of their rows, and hold one page of them at a time.
(() => {
  const PAGE = 50;
  const tables = JSON.parse(document.getElementById("table-data").textContent);
  const collator = new Intl.Collator("en", { numeric: true });
  const INFINITE = new Map([["inf", Infinity], ["-inf", -Infinity]]);

  // Numbers come before text, and empty cells last, in either direction.
  function compare(a, b, sign) {
    const [x, y] = [a, b].map((cell) => INFINITE.get(cell) ?? cell);
    const kind = (cell) => (cell === null ? 2 : typeof cell === "string" ? 1 : 0);
    if (kind(x) !== kind(y) || x === y) return kind(x) - kind(y);
    return sign * (typeof x === "string" ? collator.compare(x, y) : x - y);
  }

  function cellText(cell) {
    const isTiny = typeof cell === "number" && cell !== 0 && Math.abs(cell) < 1e-4;
    return cell === null ? "" : isTiny ? cell.toExponential() : String(cell);
  }

  function setUp(section) {
    const data = tables[section.dataset.table];
    const rows = data.rows.map((row) => row.map((c) => (Array.isArray(c) ? data.texts[c[0]] : c)));
    const shown = [...data.columns.keys()].filter((at) => at < 2 || rows.some((r) => r[at] !== null));
    const [previous, position, later] = section.querySelector(".pager").children;
    let start = 0;

    function show() {
      const body = section.querySelector("tbody");
      body.replaceChildren();
      for (const row of rows.slice(start, start + PAGE)) {
        const line = body.insertRow();
        for (const at of shown) {
          const cell = line.insertCell();
          cell.textContent = cellText(row[at]);
          if (cell.textContent.length > 30) cell.title = cell.textContent;
        }
      }
      const end = Math.min(start + PAGE, rows.length);
      const [from, to, all] = [start + 1, end, rows.length].map((n) => n.toLocaleString("en"));
      position.textContent = `${from} to ${to} of ${all}`;
      position.parentNode.hidden = rows.length <= PAGE;
      previous.disabled = start === 0;
      later.disabled = end === rows.length;
    }

    function sortBy(at, heading) {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      rows.sort((a, b) => compare(a[at], b[at], sign));
      start = 0;
      show();
    }

    const headings = section.querySelector("thead").insertRow();
    for (const at of shown) {
      const heading = headings.appendChild(document.createElement("th"));
      const button = heading.appendChild(document.createElement("button"));
      button.textContent = button.title = data.columns[at];
      heading.addEventListener("click", () => sortBy(at, heading));
    }
    for (const [button, step] of [[previous, -PAGE], [later, PAGE]]) {
      button.addEventListener("click", () => {
        start += step;
        show();
      });
    }
    show();
  }

  document.querySelectorAll("[data-table]").forEach(setUp);
})();

// Draws the plots one at a time, so that the page answers meanwhile.
(async () => {
  const { figures, hovers } = JSON.parse(document.getElementById("plot-data").textContent);
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#475569" };
  const isTouch = matchMedia("(pointer: coarse)").matches;
  const config = {
    responsive: true,
    displaylogo: false,
    showTips: false,
    doubleClick: "reset+autosize",
    modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
  };

  function withHover(trace, study) {
    if (!trace.customdata) return { ...trace, hoverinfo: "skip" };
    const describe = (number, at) =>
      study === null ? `${trace.name}<br>Trial ${number}: ${trace.y[at]}` : hovers[study][number];
    return { ...trace, hovertext: trace.customdata.map(describe), hoverinfo: "text" };
  }

  function layoutOf(own) {
    return {
      font,
      hovermode: "closest",
      hoverlabel: { bgcolor: "white", bordercolor: "#cbd5e1", align: "left", font },
      dragmode: isTouch ? false : "zoom", // A finger must still scroll the page.
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", itemsizing: "constant", traceorder: "normal" },
      ...own,
      margin: { l: 50, r: 12, t: 12, b: 30, ...own.margin },
    };
  }

  for (const element of document.querySelectorAll(".plot")) {
    await new Promise((resume) => setTimeout(resume));
    const { traces, layout, study } = figures[element.dataset.figure];
    try {
      await Plotly.newPlot(element, traces.map((t) => withHover(t, study)), layoutOf(layout), config);
    } catch (error) {
      element.textContent = "This plot could not be drawn.";
      console.error(error);
    }
  }
  document.body.dataset.drawn = "true";
})();
