// Plays `player`: for each rollout and signal, a scale and each controller's value in each frame.

const root = document.getElementById("player");
const button = root.querySelector("button");
const slider = root.querySelector("input");
const selector = root.querySelector("select");
const timeLabel = root.querySelector(".controls output");
const rolloutElements = [...root.querySelectorAll(".rollout")];
const lastFrame = player.times.length - 1;
const DURATION_S = { min: 3, max: 12 }; // playback is in real time within this range
const durationMs =
  1000 * Math.min(DURATION_S.max, Math.max(DURATION_S.min, player.times[lastFrame]));
let frameRequest = null;

const clampFraction = (fraction) => Math.min(1, Math.max(0, fraction));

// Resolves a thousandth of the signal's scale, so that the digits do not jump during playback.
function formatValue(value, { low, high }) {
  if (value === null) return "diverged";
  const decimals = Math.max(0, 3 - Math.floor(Math.log10(high - low)));
  if (decimals > 8 || Math.abs(value) >= 1e7) return value.toExponential(3);
  return Number(value.toFixed(decimals)).toFixed(decimals); // never "-0.000"
}

function drawValue(element, value, signal) {
  const { low, high, origin } = signal;
  if (element.matches("output")) {
    element.value = formatValue(value, signal);
    return;
  }
  element.style.visibility = value === null ? "hidden" : "";
  if (element.matches("g")) {
    element.setAttribute("transform", `rotate(${(((origin - value) * 180) / Math.PI) % 360})`);
  } else {
    const [start, end] = [origin, value].map((x) => 100 * clampFraction((x - low) / (high - low)));
    element.style.left = `${Math.min(start, end)}%`;
    element.style.width = `${Math.abs(end - start)}%`;
  }
}

function showFrame(frame) {
  const signals = player.rollouts[selector.selectedIndex];
  slider.value = frame;
  timeLabel.value = `${player.times[frame].toPrecision(3)} s`;
  for (const parent of root.querySelectorAll(":is(.instruments, .selected) [data-signal]")) {
    const signal = signals[parent.dataset.signal];
    for (const element of parent.querySelectorAll("[data-controller]")) {
      drawValue(element, signal[element.dataset.controller][frame], signal);
    }
  }
  const position = `${(100 * player.times[frame]) / player.times[lastFrame]}%`;
  for (const cursor of root.querySelectorAll(".selected .cursor")) {
    cursor.setAttribute("x1", position);
    cursor.setAttribute("x2", position);
  }
}

function showSelectedRollout() {
  rolloutElements.forEach((element, index) => {
    element.classList.toggle("selected", index === selector.selectedIndex);
  });
  showFrame(slider.valueAsNumber);
}

function pause() {
  cancelAnimationFrame(frameRequest);
  frameRequest = null;
  button.textContent = "Play";
}

function play() {
  const firstFrame = slider.valueAsNumber === lastFrame ? 0 : slider.valueAsNumber;
  const startMs = performance.now();
  const tick = () => {
    const elapsedFrames = Math.floor((lastFrame * (performance.now() - startMs)) / durationMs);
    const frame = Math.min(lastFrame, firstFrame + elapsedFrames);
    showFrame(frame);
    if (frame < lastFrame) frameRequest = requestAnimationFrame(tick);
    else pause();
  };
  button.textContent = "Pause";
  frameRequest = requestAnimationFrame(tick);
}

function seekToFrame(frame) {
  pause();
  showFrame(frame);
}

button.addEventListener("click", () => (frameRequest === null ? play() : pause()));
slider.addEventListener("input", () => seekToFrame(slider.valueAsNumber));
selector.addEventListener("change", showSelectedRollout);
for (const plot of root.querySelectorAll(".plot svg")) {
  plot.addEventListener("click", ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    seekToFrame(Math.round(lastFrame * clampFraction((clientX - left) / width)));
  });
}
// After a reload, the browser restores the selection without a change event.
addEventListener("pageshow", showSelectedRollout);
root.classList.add("interactive");
showSelectedRollout();

// Start once, when it first comes into view.
if (!matchMedia("(prefers-reduced-motion: reduce)").matches) {
  const observer = new IntersectionObserver(
    ([entry]) => {
      if (!entry.isIntersecting) return;
      observer.disconnect();
      if (frameRequest === null) play();
    },
    { threshold: 0.5 },
  );
  observer.observe(root.querySelector(".instruments"));
}
