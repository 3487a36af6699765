// An error stands beside the field that it is about, or else above the pictures. While that place is off the
// screen, a banner repeats it.

const byId = (id) => document.getElementById(id);
const FIELDS = ["key", "mask", "bias"];
const offScreen = new Set();

export function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text; // or a screen reader says it again
}

// `field` is one of FIELDS, or null. An empty message clears the error.
export function showError(field, message) {
  for (const name of FIELDS) {
    byId(name).ariaInvalid = name === field;
    say(`${name}-error`, name === field ? message : "");
  }
  say("error", field ? "" : message);
  showBanner();
}

const showBanner = () => say("banner", [...offScreen].map((place) => place.textContent).join(""));

const observer = new IntersectionObserver(
  (entries) => {
    for (const { target, intersectionRatio } of entries) offScreen[intersectionRatio < 0.9 ? "add" : "delete"](target);
    showBanner();
  },
  { threshold: 0.9 },
);
for (const place of document.querySelectorAll("main .error")) observer.observe(place);
