// Draw, label and train.

import { DIGITS, exampleOf, guess, learn, openTrainer } from "./model.js";
import { Pad } from "./pad.js";
import * as storage from "./storage.js";
import { build, byId, notify, showExamples, showGuess, showLosses } from "./view.js";

const STEPS_PER_ROUND = 40;
const MOST_LOSSES = 400;

let trainer;
let untrained;
let examples = [];
let losses = [];
let round; // the training that is under way
let stopping = false;

const report = (error) => notify(`Something went wrong: ${error.message}`);
const reporting = (act) => (argument) => act(argument).catch(report);
const pad = new Pad(byId("pad"), reporting(refresh));

async function refresh() {
  byId("labels").disabled = byId("clear").disabled = !pad.strokes.length;
  byId("train").disabled = !examples.length;
  byId("train").textContent = round ? "Stop" : "Train";
  const shown = examples;
  const drawn = pad.strokes.length ? [exampleOf(pad.strokes)] : [];
  const guesses = await guess(trainer, [...shown, ...drawn]);
  if (shown !== examples) return; // a later refresh has the newer ones
  showExamples(shown, guesses, reporting(remove));
  showGuess(pad.strokes.length ? guesses[shown.length] : undefined);
  showLosses(losses, trainer.stepCount);
}

function keep(key, value) {
  return storage.save(key, value).catch(() => notify("This browser will not keep your work."));
}

async function setExamples(changed) {
  examples = changed;
  await keep(
    "drawings",
    examples.map(({ strokes, label }) => ({ strokes, label })),
  );
  await refresh();
}

async function add(label) {
  const adding = setExamples([...examples, exampleOf(pad.strokes, label)]);
  pad.clear();
  await adding;
}

function remove(example) {
  return setExamples(examples.filter((other) => other !== example));
}

async function train() {
  for (let step = 0; step < STEPS_PER_ROUND && examples.length && !stopping; step++) {
    losses = [...losses, await learn(trainer, examples)].slice(-MOST_LOSSES);
    await keep("training", { state: await trainer.saveState(), losses });
    await refresh();
    await new Promise(requestAnimationFrame);
  }
}

async function trainOrStop() {
  stopping = Boolean(round);
  if (stopping) return;
  round = train().catch(report);
  await round;
  round = undefined;
  await refresh();
}

async function reset() {
  if (!confirm("Forget the training and all drawings?")) return;
  stopping = true;
  await round;
  notify("");
  await trainer.restoreState(untrained);
  losses = [];
  await keep("training", undefined);
  await setExamples([]);
  pad.clear();
}

async function download() {
  const href = URL.createObjectURL(new Blob([await trainer.saveState()]));
  Object.assign(document.createElement("a"), { href, download: "trained.safetensors" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const isListOf = (check) => (list) => Array.isArray(list) && list.length > 0 && list.every(check);
const isPoint = (point) => isListOf(Number.isFinite)(point) && point.length === 2;
const isDrawing = (kept) =>
  DIGITS.includes(kept?.label) && isListOf(isListOf(isPoint))(kept.strokes);

/** What was kept may be damaged, or from another model. Gives what the visitor should know. */
async function resume() {
  const [drawings = [], training] = await Promise.all(["drawings", "training"].map(storage.load));
  const whole = Array.isArray(drawings) ? drawings.filter(isDrawing) : [];
  examples = whole.map(({ strokes, label }) => exampleOf(strokes, label));
  const notes = whole.length === drawings?.length ? [] : ["Some saved drawings were damaged."];
  if (whole.length !== drawings?.length) await keep("drawings", whole);
  try {
    if (training) await trainer.restoreState(training.state);
    losses = isListOf(Number.isFinite)(training?.losses) ? training.losses : [];
  } catch (error) {
    notes.push(`Training starts afresh, since ${error.message}.`);
  }
  return notes.join(" ");
}

async function start() {
  build(reporting(add));
  byId("clear").onclick = () => pad.clear();
  byId("train").onclick = reporting(trainOrStop);
  byId("download").onclick = reporting(download);
  byId("reset").onclick = reporting(reset);

  await storage.takeOver(() => notify("This page is open in another tab. Close that to go on."));
  trainer = await openTrainer();
  untrained = await trainer.saveState();
  await guess(trainer, [exampleOf([[[0, 0]]])]); // starts the runtime, so that the first stroke is quick
  const note = await resume().catch(() => "This browser will not keep your work.");
  await refresh();
  notify(note);
  document.querySelector("main").inert = false;
}

start().catch(report);
