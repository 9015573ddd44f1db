// An element of the page. Strings among its children stay text.
function make(selector, properties = {}, ...children) {
    const [name, ...classes] = selector.split('.');
    const element = Object.assign(document.createElement(name), properties);
    element.classList.add(...classes);
    element.append(...children);
    return element;
}

// A button that leaves the caret where it is.
function makeButton(selector, label, onclick) {
    return make(selector, {onclick, onmousedown: (event) => event.preventDefault()}, label);
}

function cueTime(seconds) {
    const tenths = Math.round(Math.max(seconds, 0) * 10), two = (number) => String(number).padStart(2, '0');
    const hours = Math.floor(tenths / 36000), minutes = Math.floor(tenths / 600) % 60;
    return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(Math.floor(tenths / 10) % 60)}.${tenths % 10}`;
}

// The open row's heading, its text in a box or in one for each cue, and what has become of its edits.
// Only the user changes a box that has the caret or holds typing.
class Editor {
    key = null;
    // The cue that is heard alone, or null for the whole row.
    cue = null;
    heading = make('h2');
    element = make('div.editor', {hidden: true});
    fieldset = make('fieldset');
    #boxes = [];
    #edits;
    #onCue;
    #parts;

    // `run` takes the name of a command of the viewer, and `onCue` a cue that the user has chosen.
    constructor(edits, run, onCue, hasPredictions) {
        this.#edits = edits;
        this.#onCue = onCue;
        const button = (label, command, kind = 'button') => makeButton(kind, label, () => run(command));
        // Each button has one meaning and one place, so the second click of a double click undoes nothing.
        const parts = this.#parts = {
            label: make('span'),
            whole: button('Play all', 'play all', 'button.small'),
            exclude: button('Exclude row', 'exclude'),
            state: make('span.note', {role: 'status'}),
            discard: button('Discard typing', 'discard', 'button.small'),
            undo: button('Undo edits', 'undo', 'button.small'),
            include: button('Include row', 'include', 'button.small'),
            remarks: make('div'),
        };
        this.element.append(
            make('div.line', {}, parts.label, parts.whole),
            this.fieldset,
            make('div.buttons', {}, button('Save text', 'save', 'button.primary'), parts.exclude,
                hasPredictions ? button("Model's text", 'take') : ''),
            make('div.buttons.undoing', {}, parts.discard, parts.undo, parts.include),
            parts.state,
            parts.remarks,
        );
        this.fieldset.oninput = () => edits.type(this.key, this.#text);
        this.fieldset.addEventListener('focusin', ({target}) => {
            const cue = this.#boxes.indexOf(target);
            if (this.numCues && cue >= 0 && cue !== this.cue) onCue(cue);
        });
    }

    get #row() {
        return this.#edits.row(this.key);
    }

    get numCues() {
        return this.#row?.cues?.length ?? 0;
    }

    get box() {
        return this.#boxes[this.cue ?? 0];
    }

    get isFocused() {
        return this.#boxes.includes(document.activeElement);
    }

    get #text() {
        return this.#boxes.map(({value}) => this.numCues ? value.replaceAll('\n', ' ') : value).join('\n');
    }

    open(key, cue) {
        this.key = key;
        const {cues, language, direction} = this.#row;
        const box = (ariaLabel) => make('textarea', {
            ariaLabel, lang: language, dir: direction, rows: 2, maxLength: 500_000,
        });
        this.#boxes = cues?.map((_, index) => box(`Cue ${index + 1}`)) ?? [box('Text')];
        this.fieldset.replaceChildren(...cues?.map((times, index) => {
            const label = times ? times.map(cueTime).join('\n') : `${index + 1}`;
            const play = makeButton('button.time', label, () => this.#onCue(index));
            Object.assign(play, {tabIndex: -1, title: 'Play this cue alone'});
            return make('div.cue', {}, play, this.#boxes[index]);
        }) ?? this.#boxes);
        this.#fill(this.#edits.begin(key));
        this.element.hidden = false;
        this.chooseCue(cue < this.numCues ? cue : null);
    }

    chooseCue(cue) {
        this.cue = cue;
        this.fieldset.querySelector('.chosen')?.classList.remove('chosen');
        this.draw();
        if (cue === null) return;
        this.box.parentElement.classList.add('chosen');
        this.box.scrollIntoView({block: 'nearest'});
    }

    #fill(text) {
        const lines = this.numCues ? text.split('\n') : [text];
        this.#boxes.forEach((box, index) => { box.value = lines[index] ?? ''; });
    }

    // `caret` is a place in the text. Without it, the caret stays where it was.
    focus(caret) {
        this.box?.focus();
        const place = Math.min(caret, this.box?.value.length);
        if (place >= 0) this.box.setSelectionRange(place, place);
    }

    // Whether the caret is in the last line that way, as the text is wrapped. Only moving it tells.
    isAtEdge(direction) {
        const box = this.box, {selectionStart, selectionEnd, selectionDirection} = box;
        getSelection().modify('move', direction > 0 ? 'forward' : 'backward', 'lineboundary');
        const reached = box.selectionStart;
        box.setSelectionRange(selectionStart, selectionEnd, selectionDirection);
        return reached === (direction > 0 ? box.value.length : 0);
    }

    // As if it were typed, so that the browser's Undo takes it back.
    replace(text) {
        this.focus();
        this.box.select();
        document.execCommand(text ? 'insertText' : 'delete', false, text);
    }

    save() {
        this.#edits.save(this.key, {text: this.#text});
    }

    discard() {
        this.#edits.discard(this.key);
        this.#fill(this.#edits.begin(this.key));
        this.draw();
    }

    undo() {
        const {original} = this.#row;
        this.#fill(original);
        this.#edits.save(this.key, {text: original, excluded: false});
        this.#edits.type(this.key, original);
    }

    draw() {
        if (this.key === null) return;
        const edits = this.#edits, row = this.#row, parts = this.#parts;
        const isSaving = edits.isSaving(this.key), hasDraft = edits.drafts.has(this.key);
        if (!hasDraft && !this.isFocused && edits.isChangedElsewhere(this.key)) this.#fill(edits.begin(this.key));

        const title = make('span', {}, `Row ${row.number.toLocaleString('en')}`);
        this.heading.replaceChildren(title, make('bdi.meta', {}, row.about));
        const cues = this.cue === null ? `${this.numCues} cues` : `Cue ${this.cue + 1} of ${this.numCues}`;
        parts.label.textContent = this.numCues ? cues : 'Text';
        parts.whole.hidden = !this.numCues;
        parts.exclude.disabled = row.isExcluded;
        parts.include.hidden = !row.isExcluded;
        parts.undo.hidden = !row.isExcluded && !row.isCorrected;
        parts.discard.hidden = !hasDraft || isSaving;
        const state = isSaving ? 'Saving…' : hasDraft ? 'Not saved yet.' : row.isCorrected ? 'Saved.' : '';
        parts.state.textContent = `${row.isExcluded ? 'Excluded. ' : ''}${state}`;
        parts.remarks.replaceChildren(...this.#remarks(row, isSaving ? null : edits.failures.get(this.key)));
    }

    #remarks(row, failure) {
        const quote = (text) => make('div.speech.quoted', {dir: row.direction, lang: row.language}, text || '(no text)');
        const remarks = [];
        if (failure?.theirs !== undefined) {
            const message = `Not saved. ${failure.message} Save again to replace this:`;
            remarks.push(make('p.problem', {}, message), quote(failure.theirs));
        } else if (failure) {
            remarks.push(make('p.problem', {}, `Not saved. ${failure.message}`));
        } else if (this.#edits.isChangedElsewhere(this.key)) {
            remarks.push(make('p.problem', {}, 'Another window has changed the text to:'), quote(row.text));
        }
        if (row.isCorrected) remarks.push(make('p.note', {}, 'The source has:'), quote(row.original));
        return remarks;
    }
}
