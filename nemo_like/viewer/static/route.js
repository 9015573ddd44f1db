// The order in which the keys go through the rows. A stop is a row's `key`, with its `rank` if Browse lists it.
//
// An edit can move a row in a ranking, or out of it. So a stop keeps the rank that its row had on arrival, and
// the next stop is the first row beyond that rank which has not been passed. Going back retraces the stops.
class Route {
    // Whether Browse's table is still that of an earlier filter, order or page.
    isTableStale = true;
    #stops = [];
    #index = 0;
    // Whether its stops are all the rows of a table of another tab.
    isClosed = false;

    static #stopsOf(rows) {
        return [...rows].map(({dataset}) => ({key: dataset.row, rank: dataset.rank && JSON.parse(dataset.rank)}));
    }

    get #listed() {
        return this.isTableStale ? [] : Route.#stopsOf(document.querySelectorAll('#rows tr[data-row]'));
    }

    // That of the present stop.
    get rank() {
        return this.#stops[this.#index]?.rank ?? null;
    }

    startAt(stop) {
        [this.#stops, this.#index, this.isClosed] = [stop?.rank ? [stop] : [], 0, false];
    }

    // What `startFrom` needs of a row that was clicked, read at once, since its table may be drawn again.
    clicked(row) {
        const rows = row.closest('.own').querySelectorAll('tr[data-row]');
        const stops = Route.#stopsOf(rows), index = [...rows].indexOf(row);
        return row.closest('#rows') ? {stop: this.isTableStale ? null : stops[index]} : {stops, index};
    }

    startFrom({stop, stops, index}) {
        if (stops) [this.#stops, this.#index, this.isClosed] = [stops, index, true];
        else this.startAt(stop);
    }

    // Browse is about to list other rows.
    leave() {
        this.startAt(null);
        this.isTableStale = true;
    }

    // Starts at the open row if it has no stop yet, and Browse shows that row. Call it before an edit.
    pin(key) {
        if (!this.#stops.length) this.startAt(this.#listed.find((stop) => stop.key === key));
    }

    // Gives the next stop in `direction`, which is 1 or -1. `ask` has the server find one beyond the table.
    async step(direction, ask) {
        if (!this.#stops[this.#index + direction]) {
            if (this.isClosed) throw new Error(`This is the ${direction > 0 ? 'last' : 'first'} row of the list.`);
            const stops = this.#stops, rank = this.rank, passed = stops.map(({key}) => key);
            const stop = this.#nextListed(rank, direction, passed) ?? await ask({rank, direction, passed});
            // The user may have chosen another filter meanwhile.
            if (stops !== this.#stops) return stop;
            if (direction > 0) stops.push(stop);
            else stops.unshift(stop);
            this.#index = direction > 0 ? stops.length - 1 : 0;
            return stop;
        }
        this.#index += direction;
        return this.#stops[this.#index];
    }

    #nextListed(from, direction, passed) {
        const listed = this.#listed;
        if (from === null) return listed[0];
        if (direction < 0) listed.reverse();
        const isBeyond = ({rank}) => direction * (rank[0] - from[0] || rank[1] - from[1]) > 0;
        // If the whole table is beyond, nearer rows may be on the page before.
        if (listed.every(isBeyond)) return undefined;
        return listed.find((stop) => isBeyond(stop) && !passed.includes(stop.key));
    }
}
