// node visit_page.mjs CHROMIUM URL FOLDER
// Uses the page by touch on a phone's screen. Leaves its state and a screenshot in FOLDER.

import assert from "node:assert/strict";
import { launch } from "./browser.mjs";

const [chromium, url, folder] = process.argv.slice(2);
const DRAWINGS = {
  0: [
    [5, 1],
    [3, 3],
    [3, 7],
    [5, 9],
    [7, 7],
    [7, 3],
    [5, 1],
  ],
  1: [
    [5, 1],
    [5, 9],
  ],
  4: [
    [4, 1],
    [2, 6],
    [8, 6],
    [6, 6],
    [6, 3],
    [6, 9],
  ],
  7: [
    [2, 2],
    [8, 2],
    [4, 9],
  ],
};

const browser = await launch(chromium);
const context = await browser.newContext({
  viewport: { width: 360, height: 740 },
  hasTouch: true,
  isMobile: true,
});
context.setDefaultTimeout(20000);
const page = await context.newPage();
const errors = [];
page.on("pageerror", (error) => errors.push(error));
page.on("dialog", (dialog) => dialog.accept());
const devtools = await page.context().newCDPSession(page);

const textOf = (selector) => page.locator(selector).textContent();
const shown = (selector, text) => page.locator(selector, { hasText: text }).waitFor();
const tap = (name) => page.getByRole("button", { name, exact: true }).tap();
const curve = () => page.locator("polyline").getAttribute("points");

async function load() {
  await page.goto(url);
  await page.locator("main:not([inert])").waitFor();
}

async function draw(points, scale = 1) {
  await page.locator("#pad").scrollIntoViewIfNeeded();
  const { x, y, width } = await page.locator("#pad").boundingBox();
  for (const [i, [across, down]] of points.entries()) {
    const touchPoints = [
      { x: x + (scale * width * across) / 10, y: y + (scale * width * down) / 10 },
    ];
    await devtools.send("Input.dispatchTouchEvent", {
      type: i ? "touchMove" : "touchStart",
      touchPoints,
    });
  }
  await devtools.send("Input.dispatchTouchEvent", { type: "touchEnd", touchPoints: [] });
}

try {
  await load();
  assert.equal(await textOf("#notice"), "");
  for (const [digit, points] of Object.entries(DRAWINGS)) {
    await draw(points);
    await tap(digit);
  }
  await shown("#score", /^[0-3] of 4 read right/);

  await tap("Train");
  await shown("#progress", /^Step 40, loss 0\.0/);
  await shown("#score", "4 of 4 read right");
  await draw(DRAWINGS[7], 0.7);
  await shown("#guess", "7");
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
  await page.screenshot({ path: `${folder}/page.png`, fullPage: true });
  const trained = await curve();
  assert.equal(trained.split(" ").length, 40);

  await load();
  await shown("#score", "4 of 4 read right");
  await shown("#progress", "Step 40,");
  assert.equal(await curve(), trained);
  const [download] = await Promise.all([page.waitForEvent("download"), tap("Download the state")]);
  await download.saveAs(`${folder}/trained.safetensors`);
  const pixels = await page.evaluate(async () => {
    const [{ load }, { pixelsOf }] = await Promise.all([
      import("./storage.js"),
      import("./strokes.js"),
    ]);
    return (await load("drawings")).map(({ label, strokes }) => [label, pixelsOf(strokes)]);
  });

  const second = await context.newPage();
  await second.goto(url);
  await second.locator("#notice", { hasText: "another tab" }).waitFor();
  await second.close();

  await tap("Remove this 1, which is read as 1");
  await shown("#score", "3 of 3 read right");
  await tap("Reset");
  await shown("#score", "Add a few");
  await load();
  assert.match(await textOf("#progress"), /will appear/);
  assert.match(await textOf("#score"), /Add a few/);

  await draw(DRAWINGS[7]);
  await tap("7");
  await tap("Train");
  await shown("#progress", "Step");
  await page.evaluate(async () => {
    const { load, save } = await import("./storage.js");
    const train = document.querySelector("#train");
    if (train.textContent === "Stop") train.click();
    while (train.textContent === "Stop") await new Promise(requestAnimationFrame);
    const training = await load("training");
    training.state[training.state.length - 3] ^= 1;
    await save("training", training);
    await save("drawings", [...(await load("drawings")), { label: 3, strokes: [[]] }, null]);
  });
  await load();
  assert.match(await textOf("#notice"), /drawings were damaged.*starts afresh.*checksum/);
  assert.match(await textOf("#progress"), /will appear/);
  assert.match(await textOf("#score"), /of 1 read right/);
  assert.deepEqual(errors, []);
  console.log(JSON.stringify(Object.fromEntries(pixels)));
} catch (error) {
  console.error(await textOf("body"), errors);
  throw error;
} finally {
  await browser.close();
}
