package netlist

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/api"
)

func TestRead(t *testing.T) {
	const wide = "list: the list covers half of the Internet"
	for text, want := range map[string]string{
		"# list\n\n192.0.2.0/24 ; SBL1\n 192.0.2.7\t\n192.0.2.7\n2001:db8::/32": "[192.0.2.0/24 192.0.2.7/32 2001:db8::/32]",
		"\ufeff192.0.2.7\r\n\ufeff192.0.2.8\r192.0.2.9":                         "[192.0.2.7/32 192.0.2.8/32 192.0.2.9/32]",
		"192.0.2.7\t12\n\"192.0.2.8\",SE\n192.0.2.9 - a scanner":                "[192.0.2.7/32 192.0.2.8/32 192.0.2.9/32]",
		"192.0.2.1-192.0.2.4\n2001:db8:: - 2001:db8::ff x":                      "[192.0.2.1/32 192.0.2.2/31 192.0.2.4/32 2001:db8::/120]",
		"255.255.255.254-255.255.255.255":                                       "[255.255.255.254/31]",
		"0.0.0.0/8\n10.0.0.0/8\n224.0.0.0/3\n224.0.0.0/4\n8000::/1\n2000::/16":  "[0.0.0.0/8 10.0.0.0/8 224.0.0.0/3",
		"0.0.0.0/2\n0.0.0.0/3\n32.0.0.0/3":                                      "[0.0.0.0/2 ",

		"192.0.2.7\n\n192.0.2.300\n":            `list:3: "192.0.2.300" is not`,
		"192.0.2.7/24":                          "list:1: 192.0.2.7/24 has host bits",
		"192.0.2.9-192.0.2.1":                   "list:1: 192.0.2.9-192.0.2.1 is not a span",
		"192.0.2.1-9":                           "list:1: 192.0.2.1-9 is not a span",
		"10.0.0.0 255.0.0.0":                    `list:1: "10.0.0.0" is followed by`,
		"192.0.2.1, 192.0.2.2":                  `list:1: "192.0.2.1" is followed by`,
		"192.0.2.1;192.0.2.9":                   `list:1: "192.0.2.1" is followed by`,
		"192.0.2.7\n0.0.0.0/0":                  "list:2: 0.0.0.0/0 is every address",
		"any":                                   "list:1: any is every address",
		"<html>Too many requests</html>":        "list:1: this is HTML",
		`{"prefixes": []}`:                      "list:1: this is JSON",
		"\x1f\x8b\x08\x00":                      "list: the list is not text",
		"# nothing\n":                           "list: the list has no address",
		"0.0.0.0/1\n128.0.0.0/1":                wide,
		"1.0.0.0-223.255.255.255":               wide,
		"0.0.0.0-255.255.255.255":               wide,
		"2000::/3":                              wide,
		strings.Repeat("::1\n", 500_001):        "list:500001: the list has more than the limit",
		strings.Repeat("#", 1+api.MaxListBytes): "list: the list is larger than the limit of 64 MiB",
	} {
		set, err := Read("list", strings.NewReader(text))
		got := fmt.Sprint(slices.SortedFunc(set.All(), netip.Prefix.Compare))
		if err != nil {
			got = err.Error()
		}
		if !strings.HasPrefix(got, want) {
			t.Errorf("%.80q: got %.200s, want %s", text, got, want)
		}
	}
}
