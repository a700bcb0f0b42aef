package yamldoc

import "bytes"

// crowded returns the line at which YAML is seen to be past MaxNodes, or zero.
// The parser builds a whole document before it can be measured, which for
// 16 MiB of "[a,a,a" would take gigabytes, so this goes by the marks that can
// start a node. It knows neither quotes nor brackets, so an item of [...] counts
// as a key and a value; and it counts each document by itself, so that the
// marks within many documents' text do not add up.
func crowded(text []byte) (line int) {
	// The parser keeps every comment until the end of the file, and one is as large as two nodes.
	const perComment = 2
	nodes, comments := 0, 0
	for rest := range bytes.Lines(text) {
		line++
		if bytes.HasPrefix(rest, []byte("---\n")) || bytes.HasPrefix(rest, []byte("--- ")) {
			nodes = 0
		}
		marks, hashes := countMarks(rest)
		if nodes, comments = nodes+marks, comments+hashes; nodes+perComment*comments > MaxNodes {
			return line
		}
	}
	return 0
}

// countMarks estimates the nodes and the comments of one line.
func countMarks(line []byte) (nodes, comments int) {
	paid := false // for a key and its value, by the mark before the key
	inComment := false
	for i, c := range line {
		// YAML has line breaks beyond ASCII.
		endsWord := i+1 == len(line) || line[i+1] <= ' ' || line[i+1] >= 0x80
		switch {
		case c == ',' || c == '{':
			nodes, paid = nodes+2, true
		case c == '[', c == '-' && endsWord:
			nodes, paid = nodes+1, false
		case c == '?':
			nodes += 2
		case c == ':' && endsWord:
			if !paid {
				nodes += 2
			}
			paid = false
		case c == '#' && !inComment:
			comments, inComment = comments+1, true
		case c == 0x85 || c == 0xA8 || c == 0xA9: // the last bytes of those breaks
			inComment = false
		}
	}
	return nodes, comments
}
