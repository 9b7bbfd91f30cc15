// What the page keeps over a reload. IndexedDB holds bytes, which localStorage does not.

const STORE = "kept";
let opening;

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("onnxgrad-digits");
    request.onupgradeneeded = () => request.result.createObjectStore(STORE);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function transact(mode, ask) {
  const transaction = (await (opening ??= open())).transaction(STORE, mode);
  const request = ask(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Waits until no other tab has the page open, since each would overwrite the other's work. */
export function takeOver(onWaiting) {
  const waiting = setTimeout(onWaiting, 1000);
  return new Promise((granted) => {
    if (!navigator.locks) return granted(); // only a secure origin has them
    navigator.locks.request(STORE, () => new Promise(() => granted())); // held until the tab closes
  }).finally(() => clearTimeout(waiting));
}

export const load = (key) => transact("readonly", (store) => store.get(key));
export const save = (key, value) => transact("readwrite", (store) => store.put(value, key));
