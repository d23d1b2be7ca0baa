// Browse a run's saved rollouts by step, reward and text.

const SAMPLES_AT_ONCE = 24;

function browseRollouts(root, samples) {
  const control = (name) => root.querySelector(`[name=${name}]`);
  const [list, more] = [root.querySelector(".samples"), root.querySelector("button")];
  const number = (value) => (value === null ? "none" : formatValue(value));
  let limit;
  const card = (sample) => make("div", { class: "card sample" },
    make("div", {}, make("small", {}, `Step ${number(sample.step)}${sample.row === null ? "" : ` · row ${sample.row}`}`), make("div", { class: "text" }, sample.prompt)),
    make("div", {}, make("small", {}, "Reward ", make("b", {}, number(sample.reward)), ` · advantage ${number(sample.advantage)} · ${sample.details}`), make("div", { class: "text" }, sample.response)));
  const show = (count) => {
    const [step, text, order] = [control("step").value, control("text").value.toLowerCase(), Number(control("order").value)];
    const [least, most] = ["least", "most"].map((name) => control(name).valueAsNumber);
    const found = samples.filter((sample) => (!step || sample.step === Number(step)) && !(sample.reward < least || sample.reward > most)
      && [sample.prompt, sample.response, sample.details].some((part) => part.toLowerCase().includes(text)));
    list.replaceChildren(...found.sort((one, other) => order * (one.reward - other.reward)).slice(0, (limit = count)).map(card));
    root.querySelector("output").textContent = `${number(found.length)} found`;
    more.hidden = found.length <= limit;
  };
  control("step").append(...[...new Set(samples.map((sample) => sample.step))].map((step) => make("option", { value: step }, `Step ${number(step)}`)));
  root.addEventListener("input", () => show(SAMPLES_AT_ONCE));
  more.addEventListener("click", () => show(limit + SAMPLES_AT_ONCE));
  show(SAMPLES_AT_ONCE);
}
