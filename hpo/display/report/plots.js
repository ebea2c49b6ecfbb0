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
    if (!trace.customdata) return trace;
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
