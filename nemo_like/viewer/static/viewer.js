// The browser's side of events.py. It numbers the page's events, sends each until it is answered, and draws
// the parts of the page that the answer holds. The page has one of these, as `window.viewer`.
class Viewer {
    // Whether the server has more to draw.
    isBusy = false;
    #serverId;
    #clicked = '';
    #session = crypto.getRandomValues(new Uint32Array(4)).join('-');
    #seen = 0;
    #numEvents = 0;
    #unanswered = [];
    #request = null;
    #selected = null;
    #contents = {};
    #drawers = {
        editor(text) {
            const box = document.querySelector('#editor textarea');
            box.value = text;
            box.dispatchEvent(new Event('input', {bubbles: true}));
        },
    };

    constructor(serverId) {
        this.#serverId = serverId;
    }

    // Each `html_part` calls this with what Gradio gives it, when its tab is first opened.
    attach(name, element, props, trigger) {
        this.#drawers[name] = (content) => { props.value = content; };
        if (name in this.#contents) this.#draw({[name]: this.#contents[name]});
        element.addEventListener('click', (event) => this.#onClick(event, trigger));
        element.addEventListener('keydown', (event) => this.#onKey(event, trigger));
    }

    // Gradio calls this for each event that `EventChannel.listen` was given.
    send(listener, values) {
        const edited = this.#contents.edited ?? '';
        this.#unanswered.push({number: ++this.#numEvents, listener, values, clicked: this.#clicked, edited});
        this.#follow();
    }

    #onClick(event, trigger) {
        const row = event.target.closest('tr[data-row]');
        if (row) this.#select(row, trigger);
        if (event.target.matches('button:enabled')) {
            this.#clicked = event.target.dataset.action;
            trigger('click');
        }
    }

    #onKey(event, trigger) {
        const row = event.target.closest('tr[data-row]');
        const next = row && {
            Enter: row, ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling,
        }[event.key];
        if (next?.dataset.row) {
            event.preventDefault();
            next.focus();
            this.#select(next, trigger);
        }
    }

    #select(row, trigger) {
        const key = row.dataset.row;
        // The panel fades until its heading is drawn again, since a codec can take a while to load.
        if (key !== this.#selected) document.querySelector('#sound :is(h2, p)')?.classList.add('stale');
        document.querySelector('#panel').scrollTo(0, 0);
        this.#clicked = this.#selected = key;
        this.#markSelected();
        trigger('select');
    }

    #markSelected() {
        for (const row of document.querySelectorAll('tr[data-row]')) {
            row.classList.toggle('selected', row.dataset.row === this.#selected);
        }
    }

    #draw(parts) {
        Object.assign(this.#contents, parts);
        if ('sound' in parts) document.querySelector('#sound .stale')?.classList.remove('stale');
        for (const [name, content] of Object.entries(parts)) this.#drawers[name]?.(content);
        // Gradio draws in a microtask too, and would take the mark off.
        queueMicrotask(() => this.#markSelected());
    }

    async #ask(signal) {
        const body = JSON.stringify({
            server: this.#serverId, session: this.#session, seen: this.#seen, events: this.#unanswered,
        });
        // Not against the page's whole address, since fetch refuses one that holds a password.
        const url = new URL('events', location.origin + location.pathname);
        try {
            const reply = await fetch(url, {method: 'POST', body, signal});
            if (reply.ok) return await reply.json();
            if (reply.status < 500) return {refusal: await reply.text()};
        } catch {}
        return null;
    }

    // Asks until no job is left. Only the newest request's answer is read, so an older one cannot undo it.
    async #follow() {
        this.#request?.abort();
        const {signal} = this.#request = new AbortController();
        this.isBusy = true;
        while (this.isBusy && !signal.aborted) {
            const answer = await this.#ask(signal);
            if (signal.aborted) return;
            const lost = 'The viewer does not answer. Check that it is still running.';
            document.body.dataset.notice = answer ? answer.refusal ?? '' : lost;
            if (!answer) {
                await new Promise((done) => setTimeout(done, 1000));
                continue;
            }
            this.#unanswered = [];
            this.#seen = answer.version ?? this.#seen;
            this.isBusy = answer.is_busy ?? false;
            this.#draw(answer.parts ?? {});
        }
    }
}
