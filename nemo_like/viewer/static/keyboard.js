// Alt types letters on a Mac, where Control is free. The letters are none that a browser or a Mac's text boxes use.
const IS_MAC = /Mac|iP/.test(navigator.platform);
const CHORDS = {
    r: ['replay', 'replay'],
    m: ['take', "model's text"],
    x: ['exclude', 'exclude'],
    i: ['include', 'include'],
    u: ['undo', 'undo edits'],
    j: ['go to', 'go to'],
    w: ['write', 'write manifest'],
};
const CHORD_KEY = IS_MAC ? 'Control' : 'Alt';
const KEYS = {
    Enter: 'enter', Escape: 'play', F2: 'edit',
    ArrowDown: 'down', ArrowUp: 'up', PageDown: 'next row', PageUp: 'previous row',
};
const CARET_DIRECTIONS = {
    ArrowLeft: 'left', ArrowRight: 'right', Home: 'backward', End: 'forward', Backspace: 'backward', Delete: 'forward',
};

function keyLegend(hasPredictions) {
    const chords = Object.entries(CHORDS).filter(([, [command]]) => hasPredictions || command !== 'take');
    const keys = [
        ['↓ ↑', 'rows'], ['Enter', 'edit, save and go on'], ['Esc', 'play'],
        ...chords.map(([letter, [, meaning]]) => [`${CHORD_KEY}+${letter.toUpperCase()}`, meaning]),
    ];
    return make('div.keys', {}, ...keys.map(([key, meaning]) => make('span', {}, make('kbd', {}, key), meaning)));
}

// In a layout with no Latin letters, that of the same key on an English keyboard.
function letterOf({key, code}) {
    return (/^[ -~]$/.test(key) ? key : code.replace('Key', '')).toLowerCase();
}

function commandOf(event) {
    const {key, altKey, ctrlKey, metaKey, shiftKey} = event;
    // Windows reports AltGr as Control with Alt.
    if (metaKey || (altKey && ctrlKey) || event.getModifierState('AltGraph')) return undefined;
    if (altKey || ctrlKey) return ctrlKey === IS_MAC && !shiftKey ? CHORDS[letterOf(event)]?.[0] : undefined;
    return shiftKey ? {Enter: 'back'}[key] : KEYS[key];
}

// A function that does in the focused box what the key would have done there, or null if it does nothing.
function editingOf(event) {
    const {key, altKey, ctrlKey, metaKey, shiftKey} = event;
    const shortcut = (IS_MAC ? metaKey : ctrlKey) && !altKey && {a: 'selectAll', z: 'undo'}[letterOf(event)];
    if (shortcut) return () => document.execCommand(shortcut);
    if (!(key in CARET_DIRECTIONS)) return null;
    const isEnd = key === 'Home' || key === 'End', isFar = IS_MAC ? altKey : ctrlKey;
    const unit = isEnd && isFar ? 'documentboundary' : isEnd || metaKey ? 'lineboundary' : isFar ? 'word' : 'character';
    const deletion = {Backspace: 'delete', Delete: 'forwardDelete'}[key];
    return () => {
        const {selectionStart, selectionEnd} = document.activeElement;
        if (!deletion || (unit !== 'character' && selectionStart === selectionEnd)) {
            getSelection().modify(deletion || shiftKey ? 'extend' : 'move', CARET_DIRECTIONS[key], unit);
        }
        if (deletion) document.execCommand(deletion);
    };
}

// Does what the user asks for, one thing after another. While one thing waits for the server, such as the first
// row of the next page, the keys go to a box of their own. They are played back when their turn has come.
class Keyboard {
    box = make('input.type-ahead', {
        hidden: true, dir: 'auto', ariaLabel: 'Keys typed ahead', placeholder: 'Waiting for the viewer. You can type on.',
    });
    #turns = [];
    #isRunning = false;
    #composing = null;
    #editor;
    #viewer;

    constructor(viewer, editor) {
        this.#viewer = viewer;
        this.#editor = editor;
        document.addEventListener('keydown', (event) => this.#onKey(event), {capture: true});
        // Keys that wait have no row yet, so no draft holds them.
        addEventListener('beforeunload', (event) => {
            if (this.#turns.some(({text}) => text)) event.preventDefault();
        });
        const type = (text) => this.#queueEditing(() => document.execCommand('insertText', false, text), text);
        this.box.addEventListener('beforeinput', ({data, isComposing}) => {
            if (data && !isComposing) type(data);
        });
        this.box.addEventListener('compositionstart', () => {
            this.#composing = new Promise((done) => this.box.addEventListener('compositionend', ({data}) => {
                if (data) type(data);
                done();
            }, {once: true}));
        });
    }

    get isWaiting() {
        return !this.box.hidden;
    }

    // `isFree` says that the action does not depend on which row is open, and `text` is what it types.
    async queue(action, {isFree = false, text = ''} = {}) {
        this.#turns.push({action, isFree, text});
        if (this.#isRunning) return;
        this.#isRunning = true;
        while (this.#turns.length) {
            try {
                await this.#turns.shift().action();
            } catch (error) {
                this.#fail(error.message);
            }
        }
        this.#isRunning = false;
    }

    // The keys that followed were meant for a row that has not come, and must not land on another.
    #fail(message) {
        const free = this.#turns.findIndex(({isFree}) => isFree);
        const dropped = this.#turns.splice(0, free < 0 ? Infinity : free);
        const typed = dropped.map(({text}) => text).join('');
        const remark = dropped.length ? ` The keys that followed were not used${typed ? `: ${typed}` : '.'}` : '';
        this.#viewer.say(message + remark);
    }

    // An action calls this to wait for `promise`.
    async wait(promise) {
        const focused = document.activeElement;
        Object.assign(this.box, {hidden: false, value: ''});
        if (!this.#isOtherControl(focused)) this.box.focus();
        this.#editor.fieldset.disabled = true;
        const result = await promise;
        await this.#composing;
        this.#editor.fieldset.disabled = false;
        if (!this.#isOtherControl(document.activeElement)) focused.focus({preventScroll: true});
        this.box.hidden = true;
        return result;
    }

    #isOtherControl(element) {
        return element !== this.box && element.matches('input, textarea, audio') && !element.closest('#editor, #go-to');
    }

    #queueEditing(edit, text = '') {
        this.queue(() => {
            if (!document.activeElement.closest('#go-to')) this.#editor.focus();
            edit();
        }, {text});
    }

    #onKey(event) {
        const {target, key} = event;
        // Safari ends a composition before it reports the Enter that ended it.
        const isComposing = event.isComposing || event.keyCode === 229;
        const command = isComposing ? undefined : commandOf(event);
        const isOurs = command && this.#isOurs(command, event);
        // A list of Gradio's opens at any key, even one that takes the focus away, and then stays open.
        const leavesList = key === 'Tab' && target.role === 'combobox';
        if (isOurs || leavesList) event.stopPropagation();
        // One that scrolls would take the focus itself, just as it closes.
        if (leavesList) document.querySelectorAll('ul[role=listbox]').forEach((list) => { list.tabIndex = -1; });
        if (isOurs) {
            event.preventDefault();
            const row = !this.isWaiting && command === 'enter' && target.closest('tr[data-row]');
            // A key that is held down goes through the rows only as fast as they come, and edits none.
            const mayRepeat = /^(up|down)$/.test(command) && !this.isWaiting && !this.#editor.isFocused;
            if (row) this.#viewer.choose(row);
            else if (!event.repeat || mayRepeat) this.#viewer.run(command);
            return;
        }
        // Typing outside a box goes to the open row's text. No letter is a command.
        const isTyping = ([...key].length === 1 || /^(Backspace|Dead|Process)$/.test(key))
            && !event.metaKey && event.ctrlKey === event.altKey && !(key === ' ' && target.closest('button'));
        if (this.isWaiting && !this.#isOtherControl(target)) {
            const edit = !isComposing && editingOf(event);
            if (isTyping || edit) this.box.focus();
            if (edit) this.#queueEditing(edit);
        } else if (isTyping && !target.matches('input, textarea, audio')) {
            this.#editor.focus();
        }
    }

    // Whether the key means `command` where it was pressed, and is not that element's own.
    #isOurs(command, {target, altKey, ctrlKey}) {
        if (altKey || ctrlKey || command === 'edit' || target === this.box) return true;
        if (target.matches('[aria-expanded=true], [role=listbox]:not([aria-expanded]), audio')) return false;
        if (command === 'play') return true;
        const direction = {down: 1, up: -1}[command];
        if (this.#editor.isFocused) return !direction || this.#editor.isAtEdge(direction);
        if (direction) return !!target.closest('#panel') || document.querySelector('#rows').checkVisibility();
        if (command !== 'enter') return false;
        return !!target.closest('#go-to') || !target.closest('input, textarea, button, a');
    }
}
