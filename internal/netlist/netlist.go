// Package netlist reads lists of networks as their publishers write them.
package netlist

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/yamldoc"
)

// ReadFile reads the list at path.
func ReadFile(path string) (api.NetworkSet, error) {
	f, err := os.Open(path)
	if err != nil {
		return api.NetworkSet{}, err
	}
	defer func() { _ = f.Close() }() // nothing was written
	return Read(path, f)
}

// Read reads a list with an address, a CIDR or a span such as a-b on each line. What
// follows # or ; is a comment, and further columns are passed over. It takes all of
// the list or none. Errors start with name and the line.
func Read(name string, r io.Reader) (set api.NetworkSet, err error) {
	whole := yamldoc.Source{File: name}
	text, err := readText(r)
	if err != nil {
		return set, whole.Errorf("%w", err)
	}
	networks, at := make([]netip.Prefix, 0, min(strings.Count(text, "\n")+1, api.MaxNetworks)), whole
	for line := range strings.Lines(text) {
		at.Line++
		if networks, err = appendLine(networks, line); err != nil {
			return set, at.Errorf("%w", err)
		}
		if len(networks) > api.MaxNetworks {
			return set, at.Errorf("the list has more than the limit of %d networks; join neighbouring ones, or split it", api.MaxNetworks)
		}
	}
	if len(networks) == 0 {
		return set, whole.Errorf("the list has no address; check whatever was to write it")
	}
	if set = api.NewNetworkSet(networks...); mostOfIPv4(set) || mostOfIPv6(set) {
		return api.NetworkSet{}, whole.Errorf("the list covers half of the Internet or more, so it would let in or shut out nearly everybody; take out its widest networks, or list the others instead")
	}
	return set, nil
}

func readText(r io.Reader) (string, error) {
	data, err := io.ReadAll(io.LimitReader(r, api.MaxListBytes+1))
	if err != nil {
		return "", fmt.Errorf("the list cannot be read to its end: %w", err)
	}
	if len(data) > api.MaxListBytes {
		return "", fmt.Errorf("the list is larger than the limit of %d MiB; take out its comments, or split it", api.MaxListBytes>>20)
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	text := string(data)
	if err != nil || strings.Contains(text, "\x00") {
		return "", errors.New("the list is not text; unpack it, or save it as UTF-8")
	}
	return strings.ReplaceAll(strings.ReplaceAll(text, "\r\n", "\n"), "\r", "\n"), nil
}

// columnEnds may follow a column. The last is a space that does not break.
const columnEnds = " \t,|\"\u00a0"

func cutColumn(text string) (column, rest string) {
	text = strings.TrimLeft(text, columnEnds)
	if end := strings.IndexAny(text, columnEnds); end >= 0 {
		return text[:end], text[end:]
	}
	return text, ""
}

func appendLine(networks []netip.Prefix, line string) ([]netip.Prefix, error) {
	// Most lines of a long list are just a CIDR.
	if p, err := netip.ParsePrefix(strings.TrimSuffix(line, "\n")); err == nil && p.Bits() > 0 && p == p.Masked() && !p.Addr().Is4In6() {
		return append(networks, p), nil
	}
	line, _, _ = strings.Cut(line, "#")
	line, remark, _ := strings.Cut(line, ";")
	// A spreadsheet may have put its next column there.
	if next, _, _ := strings.Cut(strings.TrimRight(remark, "\n"), ";"); line != "" && isNetwork(next) {
		line += " " + next
	}
	// Files that were joined with cat have a byte order mark each.
	first, rest := cutColumn(strings.TrimSpace(strings.TrimPrefix(strings.ReplaceAll(line, "–", "-"), "\ufeff")))
	second, rest := cutColumn(rest)
	if second == "-" {
		if end, more := cutColumn(rest); isNetwork(end) {
			first += "-" + end
			second, _ = cutColumn(more)
		}
	}
	switch {
	case first == "":
		return networks, nil
	case strings.HasPrefix(first, "<"):
		return nil, errors.New("this is HTML, not a list of networks; use the address of the plain list")
	case strings.ContainsAny(first[:1], "{["):
		return nil, errors.New("this is JSON, not a list with one network to a line; use the plain list")
	case isNetwork(strings.TrimPrefix(second, "-")) || strings.HasPrefix(second, "/"):
		return nil, fmt.Errorf("%.60q is followed by %.60q, which may be a mask, the end of a span or another network; write a CIDR, a-b, or one to a line", first, second)
	}
	if from, to, isSpan := strings.Cut(first, "-"); isSpan && isNetwork(from) {
		return appendSpan(networks, from, to)
	}
	found, err := api.Source(first).Prefixes()
	if err == nil && found[0].Bits() == 0 {
		return nil, fmt.Errorf("%s is every address; take it out of the list", first)
	}
	if err != nil && !isNetwork(first) {
		return nil, fmt.Errorf("%.60q is not an address, a CIDR or a span such as 192.0.2.1-192.0.2.9; mend the line, or put # before it", first)
	}
	return append(networks, found...), err
}

func isNetwork(text string) bool {
	if text == "" {
		return false
	}
	if strings.Contains(text, "/") {
		_, err := netip.ParsePrefix(text)
		return err == nil
	}
	_, err := netip.ParseAddr(text)
	return err == nil
}

// appendSpan adds the fewest networks that have the addresses from one to another.
func appendSpan(networks []netip.Prefix, from, to string) ([]netip.Prefix, error) {
	first, _ := netip.ParseAddr(from)
	last, _ := netip.ParseAddr(to)
	first, last = first.Unmap(), last.Unmap()
	if !first.IsValid() || first.BitLen() != last.BitLen() || last.Less(first) || first.Zone()+last.Zone() != "" {
		return nil, fmt.Errorf("%.50s-%.50s is not a span; write two whole addresses of one family, the lower first", from, to)
	}
	for first.IsValid() && !last.Less(first) {
		bits := first.BitLen()
		for ; bits > 0; bits-- {
			if wider := netip.PrefixFrom(first, bits-1); wider != wider.Masked() || last.Less(lastOf(wider)) {
				break
			}
		}
		p := netip.PrefixFrom(first, bits)
		networks, first = append(networks, p), lastOf(p).Next()
	}
	return networks, nil
}

func lastOf(p netip.Prefix) netip.Addr {
	bytes := p.Addr().AsSlice()
	for i := p.Bits() / 8; i < len(bytes); i++ {
		bytes[i] |= 0xff >> max(0, p.Bits()-8*i)
	}
	last, _ := netip.AddrFromSlice(bytes)
	return last
}

// mostOfIPv4 reports whether a set has half of all addresses. The largest
// country has under two fifths, and a list of unroutable networks about a seventh.
func mostOfIPv4(set api.NetworkSet) bool {
	const half = 1 << 31
	var total int64
	for bits := range 33 {
		total += int64(set.Count(true, bits)) << (32 - bits)
	}
	if total < half {
		return false
	}
	for p := range set.All() {
		if p.Addr().Is4() && p.Bits() > 0 {
			if _, twice := set.Covering(netip.PrefixFrom(p.Addr(), p.Bits()-1)); twice {
				total -= 1 << (32 - p.Bits())
			}
		}
	}
	return total >= half
}

// mostOfIPv6 reports whether a set has the whole blocks of most regional registries.
// Counting would not do: a list of unassigned networks has nearly all of IPv6, and nobody.
func mostOfIPv6(set api.NetworkSet) bool {
	whole := 0
	blocks := []string{"2400::/12", "2600::/12", "2800::/12", "2a00::/12", "2c00::/12"}
	for _, block := range blocks {
		if _, covered := set.Covering(netip.MustParsePrefix(block)); covered {
			whole++
		}
	}
	return 2*whole > len(blocks)
}
