// What the page knows of its rows' edits: their saved state, the typing that is not saved, the saves that are
// under way, and those that failed. Each draft and save stays in the browser's storage until the server has it.
class Edits {
    // Each of these is by a row's key. A draft is as in bookmark.py.
    drafts = new Map();
    failures = new Map();
    #rows = new Map();
    // The saved text that a row's box was filled from, which tells the server what a save means to replace.
    #seen = new Map();
    #saving = [];
    // The events that the server has not yet stored.
    #outbox = new Set();
    #link;
    #prefix;
    #onChange;

    constructor(link, sourcesId, onChange) {
        this.#link = link;
        this.#prefix = `nemo-like outbox ${sourcesId} `;
        this.#onChange = onChange;
    }

    row(key) {
        return this.#rows.get(key);
    }

    // Takes in a state from `row_state`, unless a later one is known.
    learn(row) {
        if (!(this.row(row.key)?.version > row.version)) this.#rows.set(row.key, row);
        this.#onChange();
    }

    isSaving(key) {
        return this.#saving.some((wanted) => wanted.row === key);
    }

    isChangedElsewhere(key) {
        return !this.isSaving(key) && this.#seen.get(key) !== this.row(key).text;
    }

    // The text to fill the row's box with.
    begin(key) {
        const draft = this.drafts.get(key);
        this.#seen.set(key, draft?.seen ?? this.row(key).text);
        return draft?.text ?? this.row(key).text;
    }

    type(key, text) {
        const {number, text: saved} = this.row(key), seen = this.#seen.get(key);
        const plain = (some) => some.replace(/\r\n?/g, '\n').trim();
        const isSaved = !this.#isSavingText(key) && [seen, saved].map(plain).includes(plain(text));
        if (isSaved) this.failures.delete(key);
        if (!isSaved || this.drafts.has(key)) this.#keepDraft(key, isSaved ? null : {number, text, seen});
    }

    discard(key) {
        this.failures.delete(key);
        this.#keepDraft(key, null);
    }

    // `wanted` has a `text`, or says whether the row is `excluded`, or both.
    save(key, wanted) {
        // Once the other window's text has been shown, a save replaces it knowingly.
        const seen = this.failures.get(key)?.theirs ?? this.#seen.get(key);
        this.#save({row: key, number: this.row(key).number, seen, ...wanted});
    }

    async #save(wanted) {
        const key = wanted.row, hasText = 'text' in wanted;
        this.#saving.push(wanted);
        const {row, problem, conflict} = await this.#send({name: 'edit', details: wanted});
        this.#saving.splice(this.#saving.indexOf(wanted), 1);
        if (problem || conflict) {
            const failure = {message: problem ?? conflict, theirs: row?.text, hasText};
            this.failures.set(key, {number: wanted.number, ...failure});
        } else if (hasText) {
            const draft = this.drafts.get(key);
            this.failures.delete(key);
            this.#seen.set(key, row.text);
            const isSaved = [wanted.text, row.text].includes(draft?.text) && !this.#isSavingText(key);
            if (draft) this.#keepDraft(key, isSaved ? null : {...draft, seen: row.text});
        } else if (!this.failures.get(key)?.hasText) {
            this.failures.delete(key);
        }
        if (row) this.learn(row);
        else this.#onChange();
    }

    #isSavingText(key) {
        return this.#saving.some((wanted) => wanted.row === key && 'text' in wanted);
    }

    #keepDraft(key, draft) {
        if (draft) this.drafts.set(key, draft);
        else this.drafts.delete(key);
        this.#send({name: 'keep draft', details: {row: key, draft}, slot: `draft ${key}`});
    }

    async #send(event) {
        for (const earlier of this.#outbox) {
            if (event.slot && earlier.slot === event.slot) this.#outbox.delete(earlier);
        }
        this.#outbox.add(event);
        this.#storeOutbox();
        this.#onChange();
        const reply = await this.#link.ask(event);
        // A save that was refused is shown, and its text is still a draft. A draft has nothing behind it.
        if (!(event.slot ? reply.problem : reply.isUnheard)) this.#outbox.delete(event);
        this.#storeOutbox();
        return reply;
    }

    #storeOutbox() {
        const name = this.#prefix + this.#link.session, events = JSON.stringify([...this.#outbox]);
        stored(() => this.#outbox.size ? localStorage.setItem(name, events) : localStorage.removeItem(name));
    }

    // Sends what earlier pages left in their outboxes.
    resend() {
        const names = stored(() => Object.keys(localStorage)) ?? [];
        for (const name of names.filter((one) => one.startsWith(this.#prefix))) {
            for (const {slot, details} of stored(() => JSON.parse(localStorage.getItem(name))) ?? []) {
                if (slot) this.#keepDraft(details.row, details.draft);
                else this.#save(details);
            }
            localStorage.removeItem(name);
        }
    }

    // Takes the server's drafts, which have followed their rows if the source has changed. The page's own
    // typing wins. Only a new page takes up the drafts of other pages.
    adopt(drafts, isNew) {
        for (const {key, was, draft} of drafts) {
            const own = this.drafts.get(was);
            if (own ? key === null && own.text !== draft.text : !isNew) continue;
            this.drafts.delete(was);
            if (key !== was) this.failures.delete(was);
            if (key !== null) this.drafts.set(key, {...draft, ...own, number: draft.number});
        }
        this.#onChange();
    }
}
