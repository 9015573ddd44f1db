// The page has one of these, as `window.viewer`. It draws what the server sends, opens rows, carries out the
// commands of the keys and buttons, and keeps the place.
//
// A command takes effect in the page at once, and then tells the server which row it means and what it wants.
// So nothing depends on when an answer comes.
class Viewer {
    // The name of the button that was last clicked in an `html_part`.
    clicked = '';
    // As in bookmark.py. It is null until the server has said where to start.
    #place = null;
    #placeName;
    #keptPlace = '';
    #generations = new Map();
    #contents = {};
    #drawers = {};
    #wantsSound = false;
    #wantsScroll = false;
    #message = '';
    #notices = make('div.notices', {role: 'status'});
    #route = new Route();
    #link;
    #edits;
    #editor;
    #keyboard;
    #dock;

    constructor(serverId, sourcesId, hasPredictions) {
        this.#placeName = `nemo-like place ${sourcesId}`;
        this.#link = new Link(serverId, (parts) => this.#draw(parts), () => this.#place?.view);
        this.#edits = new Edits(this.#link, sourcesId, () => this.#drawEdits());
        // At once: behind keys that were typed ahead, it would take the caret back from the cue that they reach.
        const hear = (cue) => this.#hear(cue);
        this.#editor = new Editor(this.#edits, (command) => this.run(command), hear, hasPredictions);
        this.#keyboard = new Keyboard(this, this.#editor);
        const legend = keyLegend(hasPredictions), root = document.documentElement;
        this.#dock = make('div', {}, make('div.above', {}, this.#notices, this.#keyboard.box), legend);
        new ResizeObserver(() => root.style.setProperty('--keys', `${legend.offsetHeight}px`)).observe(legend);
        document.addEventListener('click', ({target}) => target.closest('#write') && this.#onWrite());
    }

    get isBusy() {
        return this.#link.isBusy || this.#keyboard.isWaiting;
    }

    // What Gradio calls

    // From each `html_part`, when its tab is first opened.
    attach(name, element, props, trigger, watch) {
        const own = {heading: this.#editor.heading, editor: this.#editor.element, dock: this.#dock}[name];
        if (own) return element.prepend(own);
        this.#drawers[name] = (content) => { props.value = content; };
        const restore = () => {
            const content = this.#contents[name];
            if (content !== undefined && content !== props.value) this.#draw({[name]: content});
        };
        restore();
        // While it opens a tab, Gradio can put back the value that a part had before a quick answer came.
        watch('value', restore);
        element.addEventListener('click', ({target, detail}) => {
            if (target.closest('tr[data-row]')) this.choose(target.closest('tr[data-row]'));
            // The first click of a double click may have put another button under the mouse.
            if (target.matches('button:enabled') && (detail < 2 || target.dataset.action === this.clicked)) {
                this.clicked = target.dataset.action;
                trigger('click');
            }
        });
    }

    // When the page has loaded. Gives the values for Browse's controls.
    async start() {
        this.#edits.resend();
        const details = {place: stored(() => JSON.parse(sessionStorage.getItem(this.#placeName)))};
        const started = this.#link.ask({name: 'start', details}).then((place) => {
            this.#place = place.problem ? {view: {}} : place;
            this.#send('browse', {start: place.start ?? 0}, 'turn');
        });
        this.#keyboard.queue(async () => {
            await this.#keyboard.wait(started);
            await this.#resume(true);
        });
        await started;
        return Object.values(this.#place.view);
    }

    // For each event of a control that `EventChannel.listen` was given.
    onControl(name, labels, values, clicked) {
        const controls = Object.fromEntries(labels.map((label, index) => [label, values[index]]));
        this.#setView(controls, clicked === 'next' || clicked === 'previous');
        this.#link.send({name, controls, clicked, details: {row: this.#editor.key}});
    }

    // For Reset. Gives the values for the filters.
    reset(blank) {
        this.#setView(blank, true);
        this.#send('browse', {}, 'reset');
        return Object.values(blank);
    }

    // The server

    #send(name, details, clicked = '') {
        this.#link.send({name, details, clicked});
    }

    // Keys wait for the reply, and are dropped if it is a problem.
    async #ask(name, details) {
        const reply = await this.#keyboard.wait(this.#link.ask({name, details}));
        if (reply.problem) throw new Error(reply.problem);
        if (reply.row) this.#edits.learn(reply.row);
        return {...reply, key: reply.row?.key};
    }

    // The place

    #setView(controls, isTurned) {
        if (!this.#place) return;
        const old = this.#place.view;
        const view = Object.fromEntries(Object.keys(old).map((label) => [label, controls[label] ?? old[label]]));
        if (isTurned || JSON.stringify(view) !== JSON.stringify(old)) {
            this.#route.leave();
            this.#keepPlace({view, follows: false});
        }
    }

    #keepPlace(changes) {
        const place = this.#place = {...this.#place, ...changes}, text = JSON.stringify(place);
        if (text === this.#keptPlace) return;
        this.#keptPlace = text;
        stored(() => sessionStorage.setItem(this.#placeName, text));
        this.#link.send({name: 'keep place', details: place, slot: 'place'});
    }

    // Finds the drafts' rows and the open one again, in a new page or after the source has been read anew.
    async #resume(isNew) {
        const {row, cue, follows, rank} = this.#place;
        const drafts = this.#link.ask({name: 'drafts'});
        const found = row && this.#link.ask({name: 'rank', details: {row}});
        const [{drafts: kept = [], problem}, reply] = await this.#keyboard.wait(Promise.all([drafts, found]));
        this.#edits.adopt(kept, isNew);
        this.say(problem ?? reply?.problem ?? '');
        if (reply?.problem && !reply.isUnheard) this.#keepPlace({row: null});
        if (!reply?.row || reply.row.key === this.#editor.key) return;
        this.#edits.learn(reply.row);
        // The rank that it has by now may be that of a corrected row, past all those still to do.
        if (follows) this.#route.startAt({key: reply.row.key, rank: (reply.row.key === row && rank) || reply.rank});
        this.#open(reply.row.key, {cue, follows, plays: false});
    }

    // Opening rows

    // For a row of any table.
    choose(row) {
        const {row: key, state} = row.dataset, start = this.#route.clicked(row);
        this.#keyboard.queue(async () => {
            this.say('');
            this.#focusPanel();
            if (state) this.#edits.learn(JSON.parse(state));
            const known = await this.#known(key);
            this.#route.startFrom(start);
            this.#open(known, {follows: false});
            this.#keepPlace({follows: !!start.stop});
        }, {isFree: true});
    }

    // Makes sure that the row's state is known, and gives its key, which is new if the source has changed.
    async #known(key) {
        const state = document.querySelector(`tr[data-row="${key}"]`)?.dataset.state;
        if (state) this.#edits.learn(JSON.parse(state));
        return this.#edits.row(key) ? key : (await this.#ask('row', {row: key})).key;
    }

    async #step(direction) {
        this.#route.pin(this.#editor.key);
        const stop = await this.#route.step(direction, async (details) => {
            const {key, rank} = await this.#ask('neighbour', details);
            return {key, rank};
        });
        const key = await this.#known(stop.key), numCues = this.#edits.row(key).cues?.length;
        const cue = numCues && this.#editor.isFocused ? (direction > 0 ? 0 : numCues - 1) : null;
        this.#open(key, {cue, follows: !this.#route.isClosed});
    }

    // Opens a row that need not be on the page. `reply` is the server's.
    #jump({key, rank, isListed = true}) {
        this.#route.startAt({key, rank});
        this.#open(key, {cue: this.#edits.row(key).cues ? 0 : null, follows: true});
        this.#editor.focus(Infinity);
        if (!isListed) this.say('Browse does not list this row with its present filter and order.');
    }

    #open(key, {cue = null, follows, plays = true}) {
        const editor = this.#editor, wasFocused = editor.isFocused;
        editor.open(key, cue);
        if (wasFocused) editor.focus(Infinity);
        if (editor.cue === null) document.querySelector('#panel').scrollTo(0, 0);
        this.#draw({sound: '', frames: '', about: '', augmented: '', fields: ''});
        [this.#wantsSound, this.#wantsScroll] = [plays, follows];
        this.#keepPlace({row: key, cue: editor.cue, follows, rank: this.#route.rank});
        if (follows) this.#send('browse', {row: key}, 'follow');
        this.#link.ask({name: 'show', details: {row: key, cue: editor.cue}})
            .then(({row}) => row && this.#edits.learn(row));
        this.#drawEdits();
    }

    // Plays a cue alone, or with null the whole row.
    #hear(cue) {
        this.#editor.chooseCue(cue);
        if (this.#editor.isFocused) this.#editor.focus();
        this.#draw({sound: ''});
        this.#wantsSound = true;
        this.#keepPlace({cue});
        this.#send('hear', {row: this.#editor.key, cue});
    }

    get #player() {
        return document.querySelector('#sound audio');
    }

    // Now, or when the sound has come. A browser plays nothing before a click or a key, and Esc does not count.
    #play() {
        this.#wantsSound = true;
        this.#player?.play().catch(({name}) => {
            if (name === 'NotAllowedError') this.say(`The browser held the sound back. Press ${CHORD_KEY}+R.`);
        });
    }

    #focusPanel() {
        Object.assign(document.querySelector('#panel'), {tabIndex: -1}).focus({preventScroll: true});
    }

    // Commands

    run(command) {
        const isFree = command === 'go to' || command === 'write';
        this.#keyboard.queue(() => {
            this.say('');
            if (this.#editor.key !== null || isFree || /^(enter|edit|up|down)$/.test(command)) {
                return this.#commands[command]();
            }
        }, {isFree});
    }

    #commands = {
        'enter': () => {
            if (document.activeElement.closest('#go-to')) return this.#goTo(document.activeElement);
            return this.#editor.isFocused ? this.#saveAndGo(1) : this.#commands.edit();
        },
        'back': () => this.#saveAndGo(-1),
        'edit': async () => {
            if (this.#editor.key === null) await this.#step(1);
            this.#editor.focus();
        },
        'down': () => this.#arrow(1),
        'up': () => this.#arrow(-1),
        'next row': () => this.#step(1),
        'previous row': () => this.#step(-1),
        'play': () => this.#player?.paused === false ? this.#player.pause() : this.#play(),
        'replay': () => {
            if (this.#player) this.#player.currentTime = 0;
            this.#play();
        },
        'play all': () => {
            // The keys act on the chosen cue, so the caret may not stay in another.
            this.#focusPanel();
            this.#hear(null);
        },
        'save': () => {
            this.#editing().save();
            this.#editor.focus();
        },
        'exclude': () => this.#edits.save(this.#editing().key, {excluded: true}),
        'include': () => this.#edits.save(this.#editing().key, {excluded: false}),
        'undo': () => this.#editing().undo(),
        'discard': () => this.#editor.discard(),
        'take': async () => {
            const editor = this.#editor;
            if (editor.numCues && editor.cue === null) this.#hear(0);
            const {texts} = await this.#ask('predictions', {row: editor.key, cue: editor.cue});
            // B's, and A's if the box has B's already.
            editor.replace(editor.box.value === texts.at(-1) ? texts[0] : texts.at(-1));
        },
        'go to': () => document.querySelector('#go-to input').select(),
        'write': async () => {
            this.#saveTyping();
            document.querySelector('#edits-tab-button').click();
            // Gradio draws a tab when it is first opened.
            while (!document.querySelector('#write')) await new Promise(requestAnimationFrame);
            document.querySelector('#write').click();
        },
    };

    // The editor, for an edit that may change the open row's rank.
    #editing() {
        this.#route.pin(this.#editor.key);
        return this.#editor;
    }

    async #goTo(box) {
        if (!box.value.trim()) return this.#commands.edit();
        document.querySelector('#browse-tab-button').click();
        const reply = await this.#ask('go to', {query: box.value});
        box.value = '';
        this.#jump(reply);
    }

    #saveTyping() {
        if (this.#edits.drafts.has(this.#editor.key)) this.#editing().save();
    }

    #onWrite() {
        const edits = this.#edits, isUnsaved = [...edits.drafts.keys()].some((key) => !edits.isSaving(key));
        this.say(isUnsaved ? 'This manifest lacks the typing that is not saved. Save that, and write it again.' : '');
    }

    #saveAndGo(direction) {
        this.#saveTyping();
        return this.#go(direction);
    }

    // To the next cue, or else the next row.
    async #go(direction) {
        const editor = this.#editor, cue = (editor.cue ?? 0) + direction;
        if (cue < 0 || cue >= editor.numCues) return this.#step(direction);
        this.#hear(cue);
        editor.focus(Infinity);
    }

    // In a box, the arrows go on to the next text as they would in one long document.
    async #arrow(direction) {
        const editor = this.#editor;
        if (!editor.isFocused) {
            this.#focusPanel();
            await this.#step(direction);
        } else if (editor.isAtEdge(direction)) {
            await this.#go(direction);
            if (direction < 0) editor.focus(0);
        } else {
            getSelection().modify('move', direction > 0 ? 'forward' : 'backward', 'line');
        }
    }

    // Drawing

    say(message) {
        this.#message = message;
        this.#drawNotices();
    }

    #draw(parts) {
        Object.assign(this.#contents, parts);
        for (const [name, content] of Object.entries(parts)) this.#drawers[name]?.(content);
        // Gradio draws in a microtask too.
        queueMicrotask(() => {
            if (parts.sound && this.#wantsSound) this.#play();
            if (parts.rows) this.#onTable(document.querySelector('#rows [data-start]')?.dataset);
            this.#markRows();
        });
    }

    #onTable(table) {
        if (!table || !this.#place) return;
        this.#route.isTableStale = false;
        this.#keepPlace({start: Number(table.start)});
        const [source] = Object.values(this.#place.view), known = this.#generations.get(source);
        this.#generations.set(source, table.generation);
        if (known && known !== table.generation) this.#keyboard.queue(() => this.#resume(false), {isFree: true});
    }

    #drawEdits() {
        this.#editor.draw();
        this.#drawNotices();
        this.#markRows();
    }

    #markRows() {
        const edits = this.#edits;
        for (const row of document.querySelectorAll('tr[data-row]')) {
            const key = row.dataset.row;
            row.classList.toggle('selected', key === this.#editor.key);
            row.classList.toggle('unsaved', edits.drafts.has(key) && !edits.isSaving(key));
            if (this.#wantsScroll && key === this.#editor.key && row.closest('#rows')) {
                this.#wantsScroll = false;
                row.scrollIntoView({block: 'nearest'});
            }
        }
    }

    // What is not saved in the other rows than the open one, whose editor says so itself.
    #drawNotices() {
        const {drafts, failures} = this.#edits;
        const isListed = ([key]) => key !== this.#editor.key && !this.#edits.isSaving(key);
        const button = ([key, {number}]) => makeButton('button.small', `Row ${number.toLocaleString('en')}`, () => {
            this.#keyboard.queue(async () => this.#jump(await this.#ask('rank', {row: key})), {isFree: true});
        });
        const failed = [...failures].filter(isListed);
        const unsaved = [...drafts].filter(isListed).filter(([key]) => !failures.has(key));
        const lines = [
            ...failed.map((row) => make('p.problem', {}, button(row), ` was not saved. ${row[1].message}`)),
            unsaved.length && make('p.notice', {}, 'Typed but not saved: ', ...unsaved.map(button)),
            this.#message && make('p.notice', {}, this.#message),
        ].filter(Boolean);
        // Not while they are the same, which would take a button away in the middle of a click.
        if (lines.map((line) => line.textContent).join('') !== this.#notices.textContent) {
            this.#notices.replaceChildren(...lines);
        }
    }
}
