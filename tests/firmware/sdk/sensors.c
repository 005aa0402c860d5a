/* Fakes of I2C and the ADC, with an MPU6050 and an AS5600 that follow their register maps. */
#include <string.h>

#include "sdk.h"

enum { MPU6050_ADDRESS = 0x68, AS5600_ADDRESS = 0x36 };

/* State that the tests read and write. */
double sdk_acceleration_g[3], sdk_rate_deg_s[3];
int sdk_raw_angle, sdk_magnet_lost, sdk_adc_counts[40];
int sdk_unplugged_address, sdk_bus_stalled;
int sdk_mpu6050_sda = 21, sdk_as5600_sda = 21;
uint8_t sdk_mpu6050[256] = {[0x6B] = 0x40, [0x75] = 0x68};
uint8_t sdk_as5600[256] = {[0x07] = 0xE0, [0x08] = 0x23}; /* with the watchdog and low power on */

static i2c_config_t buses[2];
static bool is_installed[2], is_adc_ready[8];
static int adc_width;

/* As after a loss of power. */
void sdk_reset_mpu6050(void) {
    memset(sdk_mpu6050, 0, sizeof sdk_mpu6050);
    sdk_mpu6050[0x6B] = 0x40;
    sdk_mpu6050[0x75] = 0x68;
}

static void store_sample(uint8_t *bytes, double value) {
    int count = value > 32767 ? 32767 : value < -32768 ? -32768 : (int)(value + 32768.5) - 32768;
    bytes[0] = (uint8_t)(count >> 8);
    bytes[1] = (uint8_t)count;
}

static void sample_mpu6050(void) {
    static const double counts_per_deg_s[] = {131, 65.5, 32.8, 16.4};
    bool is_asleep = sdk_mpu6050[0x6B] & 0x40;
    sdk_mpu6050[0x3A] = !is_asleep && sdk_mpu6050[0x38] & 1;
    if (is_asleep) return;
    for (int axis = 0; axis < 3; axis++) {
        store_sample(sdk_mpu6050 + 0x3B + 2 * axis,
                     sdk_acceleration_g[axis] * (16384 >> (sdk_mpu6050[0x1C] >> 3 & 3)));
        store_sample(sdk_mpu6050 + 0x43 + 2 * axis,
                     sdk_rate_deg_s[axis] * counts_per_deg_s[sdk_mpu6050[0x1B] >> 3 & 3]);
    }
    store_sample(sdk_mpu6050 + 0x41, -3920); /* 25 degrees Celsius */
}

esp_err_t i2c_param_config(int port, const i2c_config_t *config) {
    buses[port] = *config;
    bool is_valid = config->mode == I2C_MODE_MASTER && config->master.clk_speed <= 400000;
    return is_valid ? ESP_OK : ESP_FAIL;
}

esp_err_t i2c_driver_install(int port, int mode, size_t rx_size, size_t tx_size, int flags) {
    if (is_installed[port] || mode != I2C_MODE_MASTER) return ESP_FAIL;
    is_installed[port] = true;
    return ESP_OK;
}

/* Takes the transfer's time, and returns the registers of the device that acknowledged. */
static uint8_t *address_device(int port, uint8_t address, size_t byte_count) {
    sdk_require(is_installed[port], "used an I2C port with no driver");
    sdk_block(sdk_bus_stalled ? 1000000 : 9e6 * byte_count / buses[port].master.clk_speed);
    if (sdk_bus_stalled || address == sdk_unplugged_address) return NULL;
    int sda = buses[port].sda_io_num;
    if (address == MPU6050_ADDRESS && sda == sdk_mpu6050_sda) return sdk_mpu6050;
    return address == AS5600_ADDRESS && sda == sdk_as5600_sda ? sdk_as5600 : NULL;
}

esp_err_t i2c_master_write_to_device(int port, uint8_t address, const uint8_t *bytes, size_t count,
                                     TickType_t wait) {
    uint8_t *registers = address_device(port, address, 1 + count);
    if (!registers) return ESP_FAIL;
    memcpy(registers + bytes[0], bytes + 1, count - 1);
    sdk_require(!sdk_as5600[0xFF], "burned the AS5600's settings");
    if (sdk_mpu6050[0x6B] & 0x80) sdk_reset_mpu6050();
    return ESP_OK;
}

esp_err_t i2c_master_write_read_device(int port, uint8_t address, const uint8_t *bytes,
                                       size_t count, uint8_t *reply, size_t reply_count,
                                       TickType_t wait) {
    uint8_t *registers = address_device(port, address, 2 + count + reply_count);
    if (!registers) return sdk_bus_stalled ? ESP_ERR_TIMEOUT : ESP_FAIL;
    sample_mpu6050();
    sdk_as5600[0x0B] = sdk_magnet_lost ? 0x10 : 0x20;
    store_sample(sdk_as5600 + 0x0C, sdk_raw_angle & 0xFFF);
    memcpy(reply, registers + bytes[0], reply_count);
    return ESP_OK;
}

esp_err_t adc1_config_width(int width) { return adc_width = width, ESP_OK; }

esp_err_t adc1_config_channel_atten(adc1_channel_t channel, int attenuation) {
    return is_adc_ready[channel] = attenuation == ADC_ATTEN_DB_12, ESP_OK;
}

int adc1_get_raw(adc1_channel_t channel) {
    static const int pins[] = {36, 37, 38, 39, 32, 33, 34, 35};
    sdk_require(is_adc_ready[channel] && adc_width == ADC_WIDTH_BIT_12, "read an unconfigured ADC");
    return sdk_adc_counts[pins[channel]];
}
