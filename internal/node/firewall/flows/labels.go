package flows

// Label is one of the 128 bits that connection tracking keeps for each flow.
// Unlike a mark, one is set without touching what other programs store there.
type Label uint8

// Connection tracking takes whoever it hears first for a flow's caller. That
// may be a server in mid-flow, so the direction alone lets no reply in.
const (
	// LabelUnranged marks a flow to a port that no range had when it began.
	LabelUnranged Label = 124
	// LabelWorkload marks a flow that a workload began from the port on which it
	// serves. Any other masqueraded flow is on a range's number only by chance.
	LabelWorkload Label = 125
	// LabelCalled marks a flow that was seen to begin: by its SYN, for TCP.
	LabelCalled Label = 126
	// LabelServed marks a flow whose peer has been let in as an allowed source.
	// It gets in for as long as it is one, whichever side began.
	LabelServed Label = 127
)

// LabelBytes is the size of a flow's labels.
const LabelBytes = 16

// Bytes returns the labels of a flow that has only this one.
func (l Label) Bytes() []byte {
	bits := make([]byte, LabelBytes)
	bits[l/8] = 1 << (l % 8)
	return bits
}

func (l Label) in(labels []byte) bool {
	return len(labels) == LabelBytes && labels[l/8]&(1<<(l%8)) != 0
}
