// The browser's side of events.py. It numbers the page's events, sends each until it is answered, and hands on
// the parts of the page that the answer holds.
class Link {
    // Whether the server has more to say.
    isBusy = false;
    session = crypto.getRandomValues(new Uint32Array(4)).join('-');
    #serverId;
    #draw;
    #controls;
    #seen = 0;
    #numEvents = 0;
    #unanswered = [];
    // For each question's number, the function that takes its reply.
    #questions = new Map();
    #request = null;

    // `controls` gives the values that an event carries unless it has its own.
    constructor(serverId, draw, controls) {
        this.#serverId = serverId;
        this.#draw = draw;
        this.#controls = controls;
    }

    // `event` has the fields of a `PageEvent`. One with a `slot` is in no hurry: it waits for the request that
    // is under way, and takes the place of an earlier event in that slot.
    send(event) {
        const earlier = event.slot && this.#unanswered.find(({slot}) => slot === event.slot);
        if (earlier) this.#settle(earlier.number, {});
        this.#unanswered = this.#unanswered.filter((other) => other !== earlier);
        this.#unanswered.push({controls: this.#controls(), ...event, number: ++this.#numEvents});
        if (!event.slot || !this.isBusy) this.#follow();
    }

    // Gives the reply. That has a `problem` if it failed, and `isUnheard` if the server took no note of it.
    ask(event) {
        this.send(event);
        return new Promise((settle) => this.#questions.set(this.#numEvents, settle));
    }

    #settle(number, reply) {
        this.#questions.get(number)?.(reply);
        this.#questions.delete(number);
    }

    async #post(signal) {
        const body = JSON.stringify({
            server: this.#serverId, session: this.session, seen: this.#seen, events: this.#unanswered,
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
        // Events that are sent together share a request.
        await null;
        while (this.isBusy && !signal.aborted) {
            const last = this.#numEvents;
            const answer = await this.#post(signal);
            if (signal.aborted) return;
            const lost = 'The viewer does not answer. Check that it is still running. Your typing is kept.';
            document.body.dataset.notice = answer ? answer.refusal ?? '' : lost;
            if (answer) this.#read(answer, last);
            else await new Promise((done) => setTimeout(done, 1000));
        }
    }

    // `answer` is to the events up to the number `last`.
    #read({parts = {}, version = this.#seen, is_busy = false, refusal}, last) {
        this.#unanswered = this.#unanswered.filter(({number}) => number > last);
        this.#seen = version;
        this.isBusy = is_busy || this.#unanswered.length > 0;
        const isReply = ([name]) => name.startsWith('reply ');
        this.#draw(Object.fromEntries(Object.entries(parts).filter((part) => !isReply(part))));
        for (const [name, reply] of Object.entries(parts).filter(isReply)) {
            this.#settle(Number(name.split(' ')[1]), JSON.parse(reply));
        }
        const silence = {problem: refusal ?? 'The viewer gave no answer. Try again.', isUnheard: true};
        for (const number of is_busy ? [] : this.#questions.keys()) {
            if (number <= last) this.#settle(number, silence);
        }
    }
}

// A browser may refuse to store anything. The page then works without.
function stored(use) {
    try {
        return use();
    } catch {
        return null;
    }
}
