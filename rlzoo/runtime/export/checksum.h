/* CRC-32 of values of `size` bytes each, lowest byte first. Through a volatile pointer, it is
 * the flash that is read, and not what the compiler remembers. */
static uint32_t checksum(uint32_t crc, const volatile void *values, size_t bytes, size_t size) {
    const uint16_t one = 1;
    const size_t reversal = *(const unsigned char *)&one ? 0 : size - 1;
    crc = ~crc;
    for (size_t i = 0; i < bytes; ++i) {
        crc ^= ((const volatile unsigned char *)values)[i ^ reversal];
        for (int bit = 0; bit < 8; ++bit) crc = crc & 1 ? crc >> 1 ^ 0xEDB88320u : crc >> 1;
    }
    return ~crc;
}
