// The scene from above, with the camera at the bottom.

const PLAN = { left: 44, right: 288, top: 14, bottom: 256 };

function drawPlan({ objects, tan_half_fov: tanHalfFov }) {
  const positions = objects.flatMap(({ position, truth }) => [position, truth?.position]).filter(Boolean);
  const depths = positions.map(([, depth]) => depth);
  let [near, far, halfWidth] = [Math.min(...depths) - 0.01, Math.max(...depths) + 0.01, 1];
  let step;
  if (tanHalfFov) {
    step = roundStep(Math.max(far, 0.1) / 5);
    [near, far] = [0, Math.max(Math.ceil(far / step), 1) * step];
    halfWidth = Math.max(far / 4, ...positions.map(([lateral]) => 1.1 * Math.abs(lateral)));
  }
  const x = (lateral) => PLAN.left + ((lateral / halfWidth + 1) / 2) * (PLAN.right - PLAN.left);
  const y = (depth) => PLAN.bottom - ((depth - near) / (far - near)) * (PLAN.bottom - PLAN.top);
  const createGridLine = (depth, text) => [
    createSvg("line", { x1: PLAN.left, x2: PLAN.right, y1: y(depth), y2: y(depth) }),
    createSvg("text", { x: PLAN.left - 10, y: y(depth) + 4, "text-anchor": "end" }, text),
  ];
  const formatMeters = (value) => `${+value.toPrecision(3)} m`;

  byId("above").hidden = !positions.length;
  if (!positions.length) return setChildren("plan");
  const ground = [];
  if (tanHalfFov) {
    const edge = Math.min(halfWidth, tanHalfFov * far);
    const view = [[0, 0], [edge, edge / tanHalfFov], [edge, far], [-edge, far], [-edge, edge / tanHalfFov]];
    ground.push(createSvg("polygon", { points: view.map(([a, d]) => `${x(a)},${y(d)}`).join(" ") }));
    for (let depth = 0; depth < far + step / 2; depth += step) ground.push(...createGridLine(depth, formatMeters(depth)));
    const tick = roundStep(halfWidth / 3);
    for (const [lateral, text] of [[-tick, formatMeters(tick)], [0, "▲"], [tick, formatMeters(tick)]]) {
      ground.push(createSvg("text", { x: x(lateral), y: PLAN.bottom + 16, "text-anchor": "middle" }, text));
    }
  } else {
    ground.push(...createGridLine(near, "near"), ...createGridLine(far, "far"));
  }

  const markers = objects.map((object, row) => {
    if (!object.position) return null;
    const [cx, cy, truth] = [x(object.position[0]), y(object.position[1]), object.truth?.position];
    return createSvg(
      "g",
      getObjectAttributes(object, row),
      truth && createSvg("line", { x1: cx, y1: cy, x2: x(truth[0]), y2: y(truth[1]) }),
      truth && createSvg("circle", { class: "truth", cx: x(truth[0]), cy: y(truth[1]), r: 2.5 }),
      createSvg("circle", { cx, cy, r: object.outcome === "missed" ? 6 : 8.5 }),
      createSvg("text", { x: cx, y: cy + 3.5 }, getBadgeText(object, row)),
    );
  });
  setChildren("plan", ground, markers.reverse());
  const rings = objects.some(({ truth }) => truth?.position) ? " Rings are the labelled positions." : "";
  setChildren("scale", tanHalfFov ? `From above.${rings}` : "From above, not to scale.");
}

/** Rounds up to 1, 2 or 5 times a power of ten. */
function roundStep(minimum) {
  const power = 10 ** Math.floor(Math.log10(minimum));
  return [1, 2, 5, 10].map((digit) => digit * power).find((step) => step >= minimum);
}
