package history

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/berth/berth/api"
)

// ErrIllegal means that no order of the operations explains their answers.
var ErrIllegal = errors.New("the history is not linearizable: a number was held twice, a claim was lost, or an answer was stale")

// Check judges a finished history. Its error lists the operations that it cannot explain.
func (h *History) Check() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	var byGroup [groups][]porcupine.Operation
	for _, op := range settle(h.operations) {
		byGroup[op.group] = append(byGroup[op.group], porcupine.Operation{Input: op, Call: op.call, Return: op.done})
	}
	model := porcupine.Model{
		Init: func() any { return table{} },
		Step: func(state, input, _ any) (bool, any) {
			t := state.(table)
			legal := t.step(input.(operation))
			return legal, t
		},
	}
	for _, ops := range byGroup {
		switch result, info := porcupine.CheckOperationsVerbose(model, ops, 2*time.Minute); result {
		case porcupine.Illegal:
			return fmt.Errorf("%w\n%s", ErrIllegal, unexplained(ops, info))
		case porcupine.Unknown:
			return errors.New("the check did not finish")
		}
	}
	return nil
}

// table is the model of one group: the grant that each name has, if any.
type table [namesPerGroup]grant

func (t *table) step(op operation) bool {
	have := &t[op.name]
	onNode, taken := 0, false
	for _, g := range t {
		if g.node == op.node {
			onNode++
			taken = taken || g.port == op.grant.port
		}
	}
	switch {
	case op.kind == read:
		return *have == op.grant && (op.code == "" || op.code == api.CodeNotFound)
	case op.kind == release:
		if have.uid == op.uid {
			*have = grant{}
		}
		return op.code == ""
	case op.code == api.CodeClaimConflict:
		return have.uid != ""
	case op.code == api.CodeRangeExhausted:
		return have.uid == "" && onNode == rangeSize
	}
	legal := op.code == "" && have.uid == "" && !taken && op.grant.node == op.node
	*have = op.grant
	return legal
}

// settle replaces each operation without an answer by what is known of it.
//
// One that was answered "unavailable" is dropped, since that promises that
// nothing changed; if it did, later answers will not add up. A claim with an
// unknown outcome took effect if anybody saw its grant, and else did not: no
// release could have named it, and Finish reads every name. A release with an
// unknown outcome may take effect at any time until another of the same uid
// has been acknowledged.
func settle(all []operation) (settled []operation) {
	seen, released := map[string]operation{}, map[string][]int64{}
	for _, op := range all {
		if first, ok := seen[op.grant.service]; op.grant.uid != "" && (!ok || op.done < first.done) {
			seen[op.grant.service] = op
		}
		if op.kind == release && op.code == "" {
			released[op.uid] = append(released[op.uid], op.done)
		}
	}
	for _, op := range all {
		switch unknown := op.code == api.CodeOutcomeUnknown; {
		case op.code == api.CodeUnavailable || unknown && op.kind == read:
			continue
		case unknown && op.kind == claim:
			witness, ok := seen[op.service]
			if !ok {
				continue
			}
			op.code, op.grant, op.done = "", witness.grant, witness.done
		case unknown:
			op.code, op.done = "", math.MaxInt64
			for _, at := range released[op.uid] {
				op.done = min(op.done, max(at, op.call+1))
			}
		}
		settled = append(settled, op)
	}
	return settled
}
